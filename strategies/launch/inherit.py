"""What a rank takes over from the caller's process."""

import importlib
import inspect
import logging
import os
import sys
import time
import types
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

_IMPORTED_AT = time.time()


class ProcessSettings:
    """The caller's process-wide settings, read for a job of `ranks` ranks on devices of `device_type`."""

    def __init__(self, ranks: int, device_type: str) -> None:
        self.environment, self.folder = dict(os.environ), os.getcwd()
        self.path, self.argv = list(sys.path), list(sys.argv)
        self.dtype = torch.get_default_dtype()
        self.threads = max(1, torch.get_num_threads() // ranks)
        self.deterministic = torch.are_deterministic_algorithms_enabled()
        self.warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        self.anomalies = torch.is_anomaly_enabled()
        self.log_level = logging.getLogger().level
        self.cudnn = {name: getattr(torch.backends.cudnn, name) for name in ("benchmark", "deterministic", "enabled")}
        self.matmul: str | None = None
        self.fp32 = [backend.fp32_precision for backend in _precision_backends()]
        with suppress(RuntimeError):  # torch refuses to answer once the newer `fp32_precision` settings are in use
            self.matmul = torch.get_float32_matmul_precision()
        # A device type that came with no torch plugin is registered by importing the module that defines it.
        self.device_module = torch.get_device_module(device_type).is_available.__module__

    def apply(self) -> None:
        """In a rank: take them over."""
        os.environ.clear()
        os.environ.update(self.environment)
        os.chdir(self.folder)
        sys.path[:], sys.argv[:] = self.path, self.argv
        importlib.invalidate_caches()
        importlib.import_module(self.device_module)
        torch.set_default_dtype(self.dtype)
        torch.set_num_threads(self.threads)
        if self.deterministic:
            torch.use_deterministic_algorithms(True, warn_only=self.warn_only)
        torch.set_anomaly_enabled(self.anomalies)
        logging.getLogger().setLevel(self.log_level)
        for name, value in self.cudnn.items():
            setattr(torch.backends.cudnn, name, value)
        if self.matmul is not None:
            torch.set_float32_matmul_precision(self.matmul)
        for backend, precision in zip(_precision_backends(), self.fp32, strict=True):
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision


def _precision_backends() -> list[Any]:
    backends: Any = torch.backends
    return [backends, backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]


def warn_of_edits(classes: Iterable[type]) -> None:
    """Ranks import the user's files afresh, so they would run an edit that the caller has not loaded."""
    for kind in classes:
        file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
        if kind.__module__ == "__main__" or not file.endswith(".py"):
            continue
        with suppress(OSError, SyntaxError):
            if os.path.getmtime(file) > _IMPORTED_AT and _differs(kind, file):
                warnings.warn(
                    f"{file} has changed since `{kind.__name__}` was imported. The ranks run the file as it is now, "
                    "and this process the old version: reload the module, and build the objects again.",
                    stacklevel=2,
                )


def _differs(kind: type, file: str) -> bool:
    now = {code.co_qualname: code for code in _codes(compile(Path(file).read_bytes(), file, "exec"))}
    loaded = [item.__code__ for item in vars(kind).values() if inspect.isfunction(item)]
    return any(now.get(code.co_qualname) != code for code in loaded if code.co_filename == file)


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)
