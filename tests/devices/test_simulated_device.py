"""Runs the GPU tests on the simulated accelerator, in a process of their own."""

import os
import sys

import pytest
from kit import TESTS, run
from simulated_device import compiler, library


@pytest.mark.simulated
@pytest.mark.timeout(500)
@pytest.mark.skipif(not compiler() and not os.environ.get("CI"), reason="the simulated device needs a C++ compiler")
def test_the_gpu_tests_pass_on_the_simulated_accelerator():
    library()
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "gpu", "-p", "no:cacheprovider", "-n", "2"]
    out, _ = run(*command, TESTS / "devices", seconds=480, INSTEP_TEST_ACCELERATOR="sim")
    assert "| an ordinary step never waits for its own work | all " in out
    assert "skipped" not in out
