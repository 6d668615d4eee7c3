"""Putting the drop-in in the place of Lightning's Trainer."""

import sys
from functools import partial
from typing import Any

from instep.core.settings import check_names
from instep.strategies.launch import inherit

from . import standalone, trainer
from .drop_in import DropIn


def install(**settings: Any) -> None:
    """Make `Trainer` of `lightning` and of `pytorch_lightning` the drop-in, here and in the ranks.

    It also reaches modules that have imported that name already, and the classes that they have derived from it.

    Args:
        settings: Defaults for every such Trainer, such as `hang_timeout=120`, for code that you cannot pass them to.
    """
    check_names(settings, [])
    DropIn.installed_settings = DropIn.installed_settings | settings
    for ours in (trainer.Trainer, standalone.Trainer):
        theirs = ours.__bases__[-1]
        for module in list(sys.modules.values()):
            names = getattr(module, "__dict__", {})
            if names.get("Trainer") is theirs:
                names["Trainer"] = ours
            if names.get("__name__") in ("lightning.pytorch.cli", "pytorch_lightning.cli") and "LightningCLI" in names:
                init = names["LightningCLI"].__init__
                init.__defaults__ = tuple(ours if own is theirs else own for own in init.__defaults__)
        for subclass in theirs.__subclasses__():
            if not issubclass(subclass, DropIn):
                subclass.__bases__ = tuple(ours if base is theirs else base for base in subclass.__bases__)
    inherit.FIRST_CALLS["install"] = partial(install, **DropIn.installed_settings)
