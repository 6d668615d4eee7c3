"""The drop-in for the package `pytorch_lightning`. `install` puts it in place."""

from typing import TYPE_CHECKING

from pytorch_lightning.trainer.trainer import Trainer as Theirs

from .drop_in import DropIn, with_signatures_of


@with_signatures_of(Theirs)
class Trainer(DropIn, Theirs):  # type: ignore[misc,override]
    """Lightning's Trainer on instep's loop: with its watchdog, exact validation and exact resume."""

    if TYPE_CHECKING:
        __init__ = Theirs.__init__
