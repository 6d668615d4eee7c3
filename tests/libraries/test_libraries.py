"""Libraries that are built on Lightning, on the drop-in. `make test-libraries` installs them, and runs this."""

from pathlib import Path

import pytest
import torch
from kit import TESTS, run

pytestmark = [pytest.mark.libraries, pytest.mark.timeout(600)]

PYTHON = TESTS.parent / ".venv" / "libraries" / "bin" / "python"
JOBS = sorted(own for own in (TESTS / "libraries" / "jobs").glob("*.py") if own.stem not in ("common", "small"))
HOLD_GENERATORS = ["gluonts_feedforward"]
"""Their loaders cannot be sent to ranks, so each rank runs the whole script."""
OFFLINE = {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "WANDB_MODE": "disabled", "MPLBACKEND": "Agg"}


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.stem)
def test_it_gives_lightnings_results_at_one_rank_and_runs_at_two(job, monkeypatch):
    def result(which, ranks):
        (folder := home / f"{which}-{ranks}").mkdir()
        monkeypatch.chdir(folder)
        launcher = ["-m", "instep", "run", "--nproc", ranks] if ranks > 1 and job.stem in HOLD_GENERATORS else []
        run(PYTHON, *launcher, job, which, ranks, PYTHONPATH="", **OFFLINE)
        return torch.load("result.pt")

    home = Path.cwd()
    torch.testing.assert_close(result("instep", 1), result("lightning", 1), rtol=1e-4, atol=1e-4)
    assert all(torch.as_tensor(own).isfinite().all() for own in result("instep", 2).values())
