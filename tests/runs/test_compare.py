"""Runs side by side, and a run's history."""

import itertools
import json
import re
from pathlib import Path

import pytest
from kit import Regression, loader, trainer
from resumable import Resumable, fit

import instep
from instep.metrics.csv_compat import AppendingWriter

QUICK = ["trainer.accelerator=cpu", "trainer.max_epochs=1", "trainer.limit_train_batches=2"]


def table(out):
    lines = out[out.index("\nrun  ") + 1 :].partition("\ncurves:")[0].splitlines()
    heads, *rows = (re.split(r"  +", line) for line in lines)
    return [dict(zip(heads, row, strict=True)) for row in rows]


def test_a_sweep_ends_with_the_table_of_its_own_jobs(main):
    main("fit", *QUICK, "trainer.default_root_dir=sweep/old", "optimizer=sgd")
    rows = table(main("fit", "-m", *QUICK, "optimizer.lr=0.1,0.01", "trainer.default_root_dir=sweep").out)
    assert [(row["run"], row["optimizer.lr"]) for row in rows] == [("0", "0.1"), ("1", "0.01")]
    assert not any(key.startswith(("trainer", "logger")) for key in rows[0])
    for row in rows:
        summary = json.loads(Path("sweep", row["run"], "summary.json").read_text())
        assert float(row["val/loss"]) == pytest.approx(summary["val/loss"], rel=1e-4)
    assert Path("sweep/compare.png").read_bytes().startswith(b"\x89PNG")
    rows = table(main("compare", "sweep", "--metric", "val/loss", "--plot", "a.svg").out)
    assert [(row["run"], row["optimizer"]) for row in rows] == [("0", "AdamW"), ("1", "AdamW"), ("old", "SGD")]
    assert "val/accuracy" not in rows[0]
    assert "Did you mean `val/loss`" in main("compare", "sweep", "--metric", "val/los", status=2).err
    assert "no run folder nothing" in main("compare", "sweep", "nothing", status=2).err


def test_runs_of_scripts_compare_too_and_their_names_stay_text(main):
    names = ["[bold]$a^$", "_b\n"]
    for name, clip in zip(names, (None, 0.5), strict=True):
        trainer(default_root_dir=name, logger=True, gradient_clip_val=clip).fit(Regression(), loader(), loader())
    rows = table(main("compare", *names).out)
    assert [(row["run"], row["trainer.gradient_clip_val"]) for row in rows] == [(names[0], "null"), ('"_b\\n"', "0.5")]


def test_a_history_loads_from_its_folder_and_its_figure_hides_no_curve():
    own = fit(Resumable(), "single", "run")
    history = instep.load_history("run")
    assert (dict(history), history.bounds) == (dict(own.history), own.history.bounds)
    frame = history.to_dataframe()
    assert frame["val/loss"].dropna().to_dict() == dict(zip(*history["val/loss"], strict=True))
    figure = history.plot(path="a.png")
    panels = {axes.get_title(): axes for axes in figure.axes}
    assert panels["size/value"].get_position().y0 == pytest.approx(panels["size/multiplier"].get_position().y0)
    for one, other in itertools.product(figure.axes, repeat=2):
        assert not one.get_legend().get_window_extent().overlaps(other.get_window_extent())
    with pytest.raises(instep.ConfigError, match=r"There is no .*nothing/metrics.csv"):
        instep.load_history("nothing")


def test_a_checkpoint_reads_only_the_rows_that_are_new():
    writer = AppendingWriter("run")
    for step in range(1000):
        writer.log_metrics({"loss": 1.0}, step)
    writer.save()
    assert writer.count() == 1000
    path = Path("run/metrics.csv")
    path.write_bytes(b"x" * path.stat().st_size + b"1.0,1000\n")  # the old rows, if read again, would not count
    assert writer.count() == 1001
