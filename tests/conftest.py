import gc
import importlib
import logging
import os
import shutil
import sys
import time
import warnings
from pathlib import Path

import psutil
import pytest
from hydra.core.hydra_config import HydraConfig

from instep import cli
from instep.strategies.launch.fork_server import server

TESTS = Path(__file__).parent

# For every process that a test starts. Spare threads would only spin on cores that other tests need.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(TESTS)]))

if os.environ.get("INSTEP_TEST_ACCELERATOR") == "sim":
    importlib.import_module("simulated_device.register")

# The suite starts many hundreds of ranks. Each would import these again, which takes seconds if it compiles.
server.preload += ("pytest", "kit", "models", "sklearn.datasets", "networkx", "sympy.tensor.tensor")
server.preload += ("torch._inductor.compile_fx", "torch._dynamo.backends.debugging")
server.preload += ("torch.distributed.tensor.experimental", "torch._dynamo.backends.distributed")
server.preload += ("hydra", "lightning_fabric", "torch.utils.serialization")
if os.environ.get("INSTEP_TEST_ACCELERATOR") != "sim" and not shutil.which("nvidia-smi"):
    server.preload += ("compile_once",)  # with an accelerator, its backward would start threads that no fork keeps
    server.preload += ("torch.profiler._cupti_monitor", "sympy.physics.units", "safetensors.torch", "hypothesis")
    server.preload += ("torch.utils.tensorboard", "pytorch_lightning")
TIERS = [
    "slurm",
    "libraries",
    "extras",
    "devices",
    "processes",
    "large",
    "parity",
    "plan",
    "runs",
    "ordinary",
    "lightning",
    "released",
    "unit",
]


def pytest_collection_modifyitems(items):
    """The slowest tiers first, so that parallel workers finish together."""
    items.sort(
        key=lambda item: next(
            number for number, tier in enumerate(TIERS) if tier == item.path.relative_to(TESTS).parts[0]
        )
    )


def _strays():
    """Every live descendant of this process but the one idle fork server."""
    allowed = server.process.pid if server.process else None
    strays = []
    for child in psutil.Process().children(recursive=True):
        try:
            helper = any(name in " ".join(child.cmdline()) for name in ("resource_tracker", "compile_worker"))
            if child.pid != allowed and child.status() != psutil.STATUS_ZOMBIE and not helper:
                strays.append(child)
        except psutil.NoSuchProcess:
            pass
    return strays


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own folder and seed, and must leave no process behind."""
    import torch  # not at the top, which the process that only hands out the tests runs too

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(server, "stop_if_unused", lambda: None)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    gc.collect()
    gc.freeze()  # some code collects often, as the Tuner does, and would walk all imported modules each time
    yield
    deadline = time.monotonic() + 5
    while (strays := _strays()) and time.monotonic() < deadline:
        time.sleep(0.05)
    for stray in strays:
        stray.kill()
    assert not strays


@pytest.fixture
def main(monkeypatch, capsys):
    """Calls the `instep` command in this process, which saves its imports. Returns what it printed."""

    def call(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["instep", *arguments])
        try:
            cli.main()
            code = 0
        except SystemExit as ended:
            code = ended.code or 0
        finally:
            HydraConfig.instance().cfg = None
        captured = capsys.readouterr()
        assert code == status, captured.err
        return captured

    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    root = logging.getLogger()
    handlers, level = list(root.handlers), root.level
    yield call
    root.handlers[:], root.level = handlers, level  # Hydra's would write to this test's closed streams
    sys.modules.pop("mine", None)
