"""The drop-in: Lightning's Trainer, with its signature and conventions, on instep's loop."""

from typing import TYPE_CHECKING

from instep.strategies.launch.fork_server import warm_up as _warm_up
from instep.strategies.lazy import lazy_exports as _lazy_exports

if TYPE_CHECKING:
    from .installation import install
    from .trainer import Trainer

__all__ = ["Trainer", "install"]

__getattr__ = _lazy_exports(__name__, {"Trainer": ".trainer", "install": ".installation"}, lambda _: _warm_up())
