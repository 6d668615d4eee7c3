"""The wheel holds everything, and the package works outside the checkout."""

import os
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
from kit import TESTS, run

FOLDERS = {"trainer": "instep", "strategies": "instep/strategies", "conf": "instep/conf", "examples": "instep/examples"}
PIP = [sys.executable, "-m", "pip", "-q"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


@pytest.fixture
def source():
    for name in FOLDERS:
        shutil.copytree(TESTS.parent / name, f"source/{name}", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(TESTS.parent / name, "source")
    return Path("source").absolute()


def test_the_wheel_holds_every_file_and_trains_with_no_extras(source):
    files = [
        path for folder in FOLDERS for path in (source / folder).rglob("*") if path.suffix in (".py", ".yaml", ".typed")
    ]
    expected = {
        "/".join([FOLDERS[parts[0]], *parts[1:]]) for parts in (path.relative_to(source).parts for path in files)
    }
    run(*PIP, "wheel", *OFFLINE, source)
    (wheel,) = Path().glob("*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name} == expected

    # An environment with the dependencies, but neither the checkout nor the extras.
    venv.create("env")
    (packages,) = Path("env").glob("lib/*/site-packages")
    for entry in Path(site.getsitepackages()[0]).iterdir():
        if not any(
            word in entry.name
            for word in ("instep", "matplotlib", "tensorboard", "IPython", "optuna", "psutil", "hydra_plugins")
        ):
            (packages / entry.name).symlink_to(entry)
    run("env/bin/python", "-m", "pip", "-q", "install", *OFFLINE, wheel)
    out, _ = run(
        "env/bin/instep", "fit", "strategy=ddp", "trainer.devices=2", "trainer.accelerator=cpu", "trainer.max_epochs=1"
    )
    assert "finished at step 20" in out


def test_it_installs_from_a_git_url(source):
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.invalid commit -qm source"):
        subprocess.run(["git", *command.split()], cwd=source, check=True)
    run(*PIP, "install", *OFFLINE, "--target", "installed", f"git+file://{source}")
    script = "import instep.cli; print(instep.cli.__file__); instep.cli.main()"
    out, _ = run(
        sys.executable,
        "-c",
        script,
        "fit",
        "trainer.max_epochs=1",
        PYTHONPATH=os.pathsep.join([os.path.abspath("installed"), str(TESTS)]),
        INSTEP_PRELOAD="0",
    )
    assert out.startswith(os.path.abspath("installed"))
    assert "finished at step 20" in out
