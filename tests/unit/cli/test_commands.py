"""What the command line makes of its arguments, good and bad."""

import os

import pytest
import torch
import yaml
from kit import write
from lightning.pytorch import Callback

import instep


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train"], "Unknown command `train`"),
        (["fit", "strategy=dpp"], "There is no strategy `dpp`. Did you mean `dp`?"),
        (["fit", "experiment=digit"], "Did you mean `digits`?"),
        (["fit", "trainer.max_epoch=3"], "no key `trainer.max_epoch`. Did you mean `trainer.max_epochs`?"),
        (["fit", "devices=2"], "Did you mean `trainer.devices`?"),
        (["fit", "stratgy=ddp"], "Did you mean `strategy`?"),
        (["fit", "+trainer.max_epoch=3"], "Did you mean `max_epochs`?"),
        (["fit", "trainer.devices=[1,"], "Cannot read the override"),
        (["fit", "trainer.devices=999"], "CPU cores"),
        (["fit", "+model.depth=3"], "unexpected keyword argument 'depth'"),
        (["fit", "model._target_=nowhere.Model"], "No module named 'nowhere'"),
        (["fit", "constraint=rate"], "takes no argument `constraints`"),
        (["fit", "data.path=missing.npz"], "there is no file"),
        (["fit", "ckpt_path=missing.ckpt"], "There is no checkpoint at"),
        (["fit", "ckpt_path=last"], "a time-stamped one is always empty"),
        (["fit", "seed=${nothing}"], "`seed`"),
        (["fit", "strategy=ddp,dp"], "--multirun"),
    ],
)
def test_bad_input_gets_one_short_message(main, arguments, message):
    err = main(*arguments, status=2).err
    assert message in err
    assert err.startswith("instep: error:")
    assert len(err.splitlines()) <= 4


def test_configs_as_people_type_them():
    def built(*overrides):
        return instep.run(instep.compose(["trainer.accelerator=cpu", "trainer.max_steps=0", *overrides])).trainer

    own = built(
        "strategy=DP",
        "trainer.devices=[1,5]",
        "trainer.precision=bf16",
        "trainer.gradient_clip_val=None",
        "scheduler=None",
    )
    assert (own.strategy.name, own.num_devices, own.precision, own.gradient_clip_val) == ("dp", 2, "bf16-mixed", None)
    own = built("trainer.precision=16", "optimizer.lr=1e-3", "logger=null", "trainer.default_root_dir=my runs/é (1)")
    assert (own.precision, own.optimizers[0].defaults["lr"], own.loggers) == ("16-mixed", 0.001, [])
    assert own.default_root_dir == os.path.abspath("my runs/é (1)")
    assert instep.compose(["strategy=fsdp", "strategy.compile.mode=default"]).strategy.compile == {"mode": "default"}
    assert instep.compose(["strategy=model_parallel_ddp", "strategy.device_map.net=1"]).strategy.device_map == {
        "net": 1
    }
    assert instep.compose(["strategy=ddp_spawn"]).strategy == instep.compose(["strategy=DDP"]).strategy


def test_hydras_own_flags_and_tab_completion(main, monkeypatch):
    assert yaml.safe_load(main("fit", "--cfg", "job", "seed=7").out)["seed"] == 7
    assert "experiment/digits" in main("fit", "--info", "defaults").out
    assert "complete " in main("-sc", "install=bash").out
    for line, expected in [
        ("instep pre", "predict"),
        ("instep fit strategy=fs", "strategy=fsdp"),
        ("instep fit trainer.max_ep", "trainer.max_epochs="),
    ]:
        monkeypatch.setenv("COMP_LINE", line)
        assert main("-sc", "query=bash").out.splitlines()[-1].split() == [expected]


class Histogram(Callback):
    def on_train_end(self, trainer, module):
        trainer.callback_metrics.update(counts=torch.arange(3), total=torch.tensor(3))


def test_a_home_folder_a_metric_that_is_no_number_and_an_export_to_a_dotted_folder(main, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    write("configs/callbacks/histogram.yaml", f"histogram: {{_target_: {__name__}.Histogram}}")
    overrides = ["trainer.accelerator=cpu", "trainer.max_steps=1", "callbacks=histogram"]
    done = instep.run(instep.compose(overrides, config_dir="~/configs"))
    assert done.metrics["total"] == 3 and "counts" not in done.metrics
    main("export", str(done.folder), "digits-1.5")
    assert os.listdir("digits-1.5") == ["model.safetensors"]
