"""The shape of the code: which way imports point, how deep a step is, and what must be documented."""

import ast
import graphlib
import inspect
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import grimp
import pytest
import torch
from kit import STRATEGIES, TESTS, Regression, loader, note, notes, run, trainer

import instep
from instep.loops.fit import FitLoop
from instep.step.train_step import TrainStep
from instep.strategies import FSDP, DataParallel
from instep.strategies.base import FEATURES

ROOT = TESTS.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def nodes(*folders):
    for path in sorted(path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        yield from ((path.relative_to(ROOT), node) for node in ast.walk(ast.parse(path.read_text())))


@pytest.fixture(scope="module")
def imports():
    """It counts imports under TYPE_CHECKING and inside functions."""
    return grimp.build_graph("instep", include_external_packages=True, cache_dir=None)


def test_imports_point_one_way():
    out, _ = run("lint-imports", "--config", ROOT / "pyproject.toml", "--no-cache")
    assert "0 broken" in out


def test_no_modules_import_each_other_in_a_circle(imports):
    assert imports.direct_import_exists(importer="instep", imported="instep.trainer")  # under TYPE_CHECKING
    assert imports.direct_import_exists(importer="instep.cli.instantiate", imported="instep.trainer")  # in a function
    graphlib.TopologicalSorter(
        {own: imports.find_modules_directly_imported_by(own) for own in imports.modules}
    ).prepare()


def test_only_the_command_line_imports_hydra(imports):
    assert all(own.startswith("instep.cli.") for own in imports.find_modules_that_directly_import("hydra"))


def test_every_package_that_we_import_is_declared(imports):
    def name(requirement):
        return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")

    extras = PROJECT["optional-dependencies"]
    declared = {name(own) for own in [*PROJECT["dependencies"], *extras["plot"], *extras["tables"], *extras["lm"]]}
    foreign = {own for own in imports.modules if not own.startswith("instep")} - sys.stdlib_module_names
    providers = packages_distributions()
    missing = {own for own in foreign if not declared & set(map(name, providers.get(own, [own])))}
    assert missing == {"IPython"}  # imported only inside a notebook


def test_loops_and_steps_read_no_flag_that_stands_for_a_strategy():
    flags = {"lockstep", "alters_model", "multiprocess", "unsupported", "name", "backend"}
    read = [
        f"{path}:{node.lineno}"
        for path, node in nodes("trainer/loops", "trainer/step")
        if isinstance(node, ast.Attribute) and node.attr in flags and "strategy" in ast.unparse(node.value)
    ]
    assert not read


def test_the_features_that_are_asked_for_and_refused_are_the_listed_ones():
    calls = [node for _, node in nodes("trainer", "strategies") if isinstance(node, ast.Call)]
    asked = {call.args[0].value for call in calls if getattr(call.func, "attr", "") == "require"}
    assert asked == set(FEATURES) >= {*FSDP.unsupported, *DataParallel.unsupported}


def test_the_fit_loop_and_the_update_each_fit_on_a_screen():
    for function in (FitLoop.run, TrainStep.run):
        assert len(inspect.getsourcelines(function)[0]) <= 45


@pytest.mark.parametrize("strategy", [*STRATEGIES, "fsdp_blocks"])
def test_at_most_five_of_our_frames_lie_between_the_fit_loop_and_the_step(strategy):
    ours = str(Path(instep.__file__).parent)

    class Looking(Regression):
        def training_step(self, batch, batch_idx):
            self.look()
            return self.loss(batch)

        @torch.compiler.disable
        def look(self):
            frames = [own.frame.f_code.co_qualname for own in inspect.stack(0) if own.filename.startswith(ours)]
            note("frames", frames[: frames.index("FitLoop.run")] if "FitLoop.run" in frames else frames)

    trainer(strategy, accumulate_grad_batches=2).fit(Looking(), loader(8, 4))
    assert all(1 <= len(frames) <= 5 for frames in notes("frames")), notes("frames")
    assert len(notes("frames")) == (2 if strategy == "single" else 4)


def test_every_class_says_what_it_is_for():
    bare = [
        f"{path}: {node.name}"
        for path, node in nodes("trainer", "strategies", "examples")
        if isinstance(node, ast.ClassDef) and not ast.get_docstring(node)
    ]
    assert not bare


def test_linux_only_calls_are_in_one_module():
    words = r"sys\.platform|prctl|tgkill|memfd_|sched_getaffinity|SIGRTMIN|sigwaitinfo"
    words += r"|posix_f|fcntl|CDLL|\"/proc|import resource\b"
    paths = [path for folder in ("trainer", "strategies") for path in (ROOT / folder).rglob("*.py")]
    assert [path.name for path in paths if re.search(words, path.read_text())] == ["system.py"]
