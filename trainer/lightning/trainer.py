"""The drop-in for the package `lightning`."""

from typing import TYPE_CHECKING

from lightning.pytorch.trainer.trainer import Trainer as Theirs

from .drop_in import DropIn, with_signatures_of


@with_signatures_of(Theirs)
class Trainer(DropIn, Theirs):  # type: ignore[misc,override]
    """Lightning's Trainer on instep's loop: with its watchdog, exact validation and exact resume."""

    if TYPE_CHECKING:
        __init__ = Theirs.__init__
