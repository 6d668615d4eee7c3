"""Keeps a released name importable from the module that defined it, where a pickle or a `_target_` looks for it."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

HOMES = {
    "instep.checkpoints.keeper": "instep.callbacks.run_checkpoint",
    "instep.config": "instep.cli.config",
    "instep.constraints.constrained": "instep.constrained",
    "instep.predictions": "instep.checkpoints.predictions",
}


class MovedModules:
    """An import hook that answers each old path in `HOMES` with the module at the new one."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in HOMES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(HOMES[module.__name__])
