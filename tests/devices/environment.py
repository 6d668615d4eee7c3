"""What the GPU tests and benchmarks run on. As a script, it says what is missing, before anything starts."""

import importlib
import os
import platform
import sys
from importlib.util import find_spec

PACKAGES = {
    **{name: name for name in ("torch", "lightning", "torchmetrics", "omegaconf", "cloudpickle", "rich", "psutil")},
    "hydra": "hydra-core",
    "sklearn": "scikit-learn",
    "pytest": "pytest",
    "xdist": "pytest-xdist",
    "pytest_timeout": "pytest-timeout",
}


def accelerator():
    """The type of the process's devices, or None."""
    import torch

    if os.environ.get("INSTEP_TEST_ACCELERATOR") == "sim":
        importlib.import_module("simulated_device.register")
    return getattr(torch.accelerator.current_accelerator(check_available=True), "type", None)


def description():
    import lightning
    import torch

    kind, count = accelerator(), torch.accelerator.device_count()
    devices = f"{count} simulated devices, on the CPU" if kind == "sim" else f"{count} × {kind}"
    if kind == "cuda":
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        devices = f"{count} × {torch.cuda.get_device_name()}, CUDA {torch.version.cuda}, NCCL {nccl}"
    return (
        f"{devices}; Python {platform.python_version()}, torch {torch.__version__}, Lightning {lightning.__version__}"
    )


if __name__ == "__main__":
    if missing := [package for module, package in PACKAGES.items() if find_spec(module) is None]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Install what is missing, or name another with PYTHON=.")
    if accelerator() is None:
        sys.exit(
            f"torch in {sys.executable} sees no GPU. Name another Python with PYTHON=, or rehearse on the simulated "
            "device with INSTEP_TEST_ACCELERATOR=sim."
        )
