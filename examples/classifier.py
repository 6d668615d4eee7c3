"""What the classifying experiments share."""

from typing import Any

from torch import Tensor, nn

import instep
from instep import optim


class Classifier(instep.Module):
    """A cross-entropy classifier. `forward` gives logits in the last dimension, for each sample or position."""

    def __init__(self, optimizer: Any, scheduler: Any) -> None:
        super().__init__()
        self.make_optimizer, self.make_scheduler = optimizer, scheduler

    def _step(self, batch: list[Tensor], stage: str) -> Tensor:
        inputs, labels = batch
        logits = self(inputs)
        loss = nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten())
        self.log(f"{stage}/loss", loss, prog_bar=stage == "train")
        self.log(f"{stage}/accuracy", (logits.argmax(-1) == labels).to(loss.dtype).mean(), prog_bar=stage == "val")
        return loss

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return self._step(batch, "train")

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self._step(batch, "val")

    def test_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self._step(batch, "test")

    def predict_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        logits: Tensor = self(batch[0])
        return logits.argmax(-1)

    def configure_optimizers(self) -> Any:
        return optim.configure(self, self.make_optimizer, self.make_scheduler)
