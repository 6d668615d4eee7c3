"""A simulated accelerator: devices sim:0..3, with real arithmetic and CUDA's error on mixed devices.

Importing `simulated_device.register` makes it the process's accelerator for good, so its tests run in a
process of their own. It can warn wherever CUDA would make the host wait. Its streams do nothing, so it shows
no race between them, and nothing about NCCL.
"""

import hashlib
import shutil
import subprocess
from pathlib import Path

import torch

SOURCE = Path(__file__).with_name("backend.cpp")


def compiler():
    return shutil.which("g++") or shutil.which("clang++")


def library():
    """Built on first use, for this source and this torch."""
    key = hashlib.sha256(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:12]
    built = SOURCE.parents[3] / "build" / f"simulated-device-{key}.so"
    if not built.exists():
        built.parent.mkdir(exist_ok=True)
        home, partial = Path(torch.__file__).parent, built.with_suffix(".partial")
        flags = ["-std=c++20", "-O0", "-shared", "-fPIC", "-w", f"-I{home}/include"]
        links = [f"-L{home}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{home}/lib"]
        subprocess.run([compiler(), *flags, SOURCE, "-o", partial, *links], check=True)
        partial.rename(built)
    return built
