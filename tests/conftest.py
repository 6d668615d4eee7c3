import os
import time

import psutil
import pytest
import torch

if os.environ.get("INSTEP_TEST_ACCELERATOR") == "sim":
    import simulated_device.register  # noqa: F401

from instep.strategies.launch.fork_server import server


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
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(server, "stop_if_unused", lambda: None)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    deadline = time.monotonic() + 5
    while (strays := _strays()) and time.monotonic() < deadline:
        time.sleep(0.05)
    for stray in strays:
        stray.kill()
    assert not strays
