"""What a rank takes over from the caller's process."""

import csv
import importlib
import inspect
import locale
import logging
import multiprocessing
import os
import pickle
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from instep.strategies import compile_compat, system
from instep.strategies.own_code import codes_in

from . import forwarding
from .fork_server import import_path
from .transport import checksum_of

_IMPORTED_AT = time.time()

FIRST_CALLS: dict[str, Callable[[], object]] = {}
"""What each rank calls before it imports any of the user's modules, such as `instep.lightning.install`."""


@dataclass(frozen=True)
class _Setting:
    """One process-wide setting that lives outside any module's variables."""

    read: Callable[[], Any]
    write: Callable[[Any], object]


def _attribute(owner: Any, name: str) -> _Setting:
    return _Setting(partial(getattr, owner, name), partial(setattr, owner, name))


def _umask() -> int:
    mask = os.umask(0o077)
    os.umask(mask)
    return mask


def _if_known(setting: _Setting) -> _Setting:
    """Wrap a `setting` that this torch may lack, or refuses to read once the newer `fp32_precision` ones are in use."""

    def read() -> Any:
        with suppress(RuntimeError, AttributeError):
            return setting.read()
        return None

    return _Setting(read, lambda value: None if value is None else setting.write(value))


def _kernel_settings() -> list[_Setting]:
    """The settings of torch's backends. The older precision settings come first, since they overwrite the newer."""
    backends: Any = torch.backends
    cuda, cudnn, mkldnn = backends.cuda, backends.cudnn, backends.mkldnn
    switches = ("benchmark", "benchmark_limit", "deterministic", "enabled", "depthwise_kernel", "allow_tf32")
    reductions = [f"allow_{half}_reduced_precision_reduction" for half in ("fp16", "bf16")]
    precise = (backends, cudnn, mkldnn, cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn)

    def reduction(name: str) -> _Setting:
        write = partial(setattr, cuda.matmul, name)
        return _Setting(lambda: (getattr(cuda.matmul, name), getattr(cuda.matmul, f"{name}_split_k")), write)

    def library(choose: Callable[..., Any]) -> _Setting:
        return _Setting(lambda: choose().name.lower(), choose)

    settings = [
        *(_attribute(cudnn, name) for name in switches),
        *(_attribute(mkldnn, name) for name in ("deterministic", "enabled")),
        *map(reduction, reductions),
        _attribute(cuda.matmul, "allow_fp16_accumulation"),
        *(
            _Setting(getattr(cuda, f"{name}_sdp_enabled"), getattr(cuda, f"enable_{name}_sdp"))
            for name in ("flash", "mem_efficient", "math", "cudnn")
        ),
        _Setting(cuda.fp16_bf16_reduction_math_sdp_allowed, cuda.allow_fp16_bf16_reduction_math_sdp),
        library(cuda.preferred_linalg_library),
        *([] if torch.version.hip else [library(cuda.preferred_blas_library)]),  # asking would open a ROCm device
        _attribute(torch.utils.deterministic, "fill_uninitialized_memory"),
        _Setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        *(_attribute(owner, "fp32_precision") for owner in precise),
    ]
    return list(map(_if_known, settings))


def _log_levels() -> dict[str, int]:
    return {own.name: own.level for own in forwarding.all_loggers() if own.level}


def _set_log_levels(levels: dict[str, int]) -> None:
    for name, level in levels.items():
        if (logger := logging.getLogger(name)).level != level:  # setting one clears a cache in every logger
            logger.setLevel(level)


def _flushes_denormals() -> bool:
    return not torch.tensor(sys.float_info.min, dtype=torch.float64, device="cpu") / 2


def _set_configs(configs: dict[str, dict[str, Any]]) -> None:
    for name, values in configs.items():
        for key, value in values.items():
            setattr(importlib.import_module(name), key, value)


def _configs() -> dict[str, dict[str, Any]]:
    changed = {
        name: {key: value for key, value in values.items() if checksum_of(value) is not None}
        for name, values in compile_compat.changed_configs().items()
    }
    return {name: values for name, values in changed.items() if values}


def _default_device() -> str:
    """The type of the default device. The index is left out, so that it means each rank's own device."""
    return torch.get_default_device().type


def _numeric_settings() -> list[_Setting]:
    return [
        _Setting(np.geterr, lambda errors: np.seterr(**errors)),
        _Setting(np.get_printoptions, lambda options: np.set_printoptions(**options)),
        _Setting(torch.get_default_dtype, torch.set_default_dtype),
        _Setting(_default_device, torch.set_default_device),
        _Setting(_flushes_denormals, torch.set_flush_denormal),
        _Setting(
            lambda: (
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            ),
            lambda modes: torch.use_deterministic_algorithms(modes[0], warn_only=modes[1]),
        ),
        _Setting(torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        *_kernel_settings(),
    ]


def _settings() -> list[_Setting]:
    return [
        _Setting(_umask, os.umask),
        *(_Setting(*own) for own in system.resource_limits().values()),
        _Setting(partial(os.getpriority, os.PRIO_PROCESS, 0), partial(os.setpriority, os.PRIO_PROCESS, 0)),
        _Setting(sys.getrecursionlimit, sys.setrecursionlimit),
        _Setting(partial(locale.setlocale, locale.LC_ALL), partial(locale.setlocale, locale.LC_ALL)),
        _Setting(csv.field_size_limit, csv.field_size_limit),
        _Setting(
            partial(multiprocessing.get_start_method, True), partial(multiprocessing.set_start_method, force=True)
        ),
        _Setting(torch.multiprocessing.get_sharing_strategy, torch.multiprocessing.set_sharing_strategy),
        _Setting(_log_levels, _set_log_levels),
        _Setting(lambda: logging.root.manager.disable, logging.disable),
        _attribute(RemovableHandle, "next_id"),  # or a new hook would take the place of one that came with the job
    ]


class ProcessSettings:
    """The caller's process-wide settings, read for a job of `ranks` ranks on devices of `device_type`."""

    def __init__(self, ranks: int, device_type: str) -> None:
        self.environment, self.folder = dict(os.environ), os.getcwd()
        self.path, self.argv = import_path(), list(sys.argv)
        self.log_files = forwarding.share_log_files()
        self.threads = max(1, torch.get_num_threads() // ranks)
        self.values = cloudpickle.dumps(([setting.read() for setting in _settings()], _configs()))
        self.first_calls = cloudpickle.dumps(list(FIRST_CALLS.values()))
        self.numeric = cloudpickle.dumps([setting.read() for setting in _numeric_settings()])
        # A device type that came with no torch plugin is registered by importing the module that defines it.
        self.device_module = torch.get_device_module(device_type).is_available.__module__

    def apply(self) -> None:
        """In a rank: apply the caller's settings."""
        os.environ.clear()
        os.environ.update(self.environment)
        os.chdir(self.folder)
        sys.path[:], sys.argv[:] = self.path, self.argv
        forwarding.append_to_log_files(self.log_files)
        importlib.import_module(self.device_module)
        torch.set_num_threads(self.threads)
        values, configs = pickle.loads(self.values)
        _set_configs(configs)
        _write(_settings(), values)
        self.apply_numeric()
        for call in pickle.loads(self.first_calls):
            call()

    def apply_numeric(self) -> None:
        """Apply the numeric settings. Repeat it after the user's imports, which may change one, such as the dtype."""
        _write(_numeric_settings(), pickle.loads(self.numeric))


def _write(settings: list[_Setting], values: list[Any]) -> None:
    for setting, value in zip(settings, values, strict=True):
        if setting.read() != value:
            setting.write(value)


def warn_of_edits(classes: Iterable[type]) -> None:
    """Warn if the source of any of `classes` was edited since its import. Ranks import afresh, and run the edit."""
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
    now = {code.co_qualname: code for code in codes_in(compile(Path(file).read_bytes(), file, "exec"))}
    loaded = [item.__code__ for item in vars(kind).values() if inspect.isfunction(item)]
    return any(now.get(code.co_qualname) != code for code in loaded if code.co_filename == file)
