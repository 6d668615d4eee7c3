"""What `verify` keeps of one run."""

from typing import Any

import torch
from lightning.pytorch import Callback
from torch import Tensor
from torch.distributed.tensor import DTensor

from instep.core.rng import drew_since
from instep.strategies import regions, tree

from .objects import held_generators, numbers_in

GRADIENT, WEIGHT, METRIC, RETURNED = (
    "the gradient of",
    "the value of",
    "the validation metric",
    "what the run leaves in",
)


class Recorder(Callback):
    """Keeps what one process would hold in each of `steps` updates, and then ends the fit with a validation."""

    def __init__(self, steps: int) -> None:
        self.last_step = steps
        self.tensors: dict[tuple[int, str], dict[str, Tensor]] = {}
        """The recorded tensors, by step and kind, in the order of the run."""
        self.losses: dict[int, float] = {}
        """The loss of each update's first batch, as the shares' weighted mean."""
        self.at_start: dict[str, Tensor] = {}
        """The numbers in the model as the run found it, but for large tensors."""
        self.first_batch: list[Any] = []
        """The tensors of the first batch, as one list for each share."""
        self.updates = 0
        self.noisy = False
        """Whether a step has drawn random numbers. Under exact noise it always seems to have."""
        self.own_generator = False
        """Whether a step has drawn from a generator that the model holds."""
        self.untied: list[str] = []
        """The messages from exact noise about draws that it cannot tie to samples."""
        self.splits = True
        self._gradients: dict[str, Tensor] = {}
        self._generators: list[Any] = []
        self._metrics: dict[str, Tensor] = {}

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        self.at_start = {path: own for path, own in numbers_in({"model": module}).items() if own.numel() < 1 << 16}

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        self._generators = held_generators(module)
        if not self.first_batch:
            self.splits = trainer.active_run.loaders.open("train")[0].source.splits
            own = [leaf for leaf in tree.leaves(tree.to_device(batch, torch.device("cpu"))) if isinstance(leaf, Tensor)]
            self.first_batch = trainer.strategy.world.gather_shares([leaf.clone() for leaf in own], "`verify`")

    def on_before_backward(self, trainer: Any, module: Any, loss: Tensor) -> None:
        self.noisy |= drew_since(trainer.active_run.model.last_key, trainer.strategy.devices)
        self.own_generator |= held_generators(module) != self._generators

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        for name, parameter in module.named_parameters():
            if (gradient := parameter.grad) is not None:
                whole = regions.whole_of(gradient) if isinstance(gradient, DTensor) else gradient.to_dense()
                self._gradients[name] = whole.to("cpu", copy=True)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        loss, size = outputs.get("loss"), trainer.active_run.logs.training.samples
        own = (
            (float(loss), float(outputs.get("weight", size)))
            if isinstance(loss, Tensor) and loss.numel() == 1 and size
            else (0, 0)
        )
        shares = trainer.strategy.world.gather_shares(own, "`verify`")
        if total := sum(weight for _, weight in shares):
            self.losses.setdefault(self.updates, sum(loss * weight for loss, weight in shares if weight) / total)
        if trainer.global_step > self.updates:
            state = trainer.strategy.state_dict(module).items()
            weights = {k: v.to("cpu", copy=True) for k, v in state if isinstance(v, Tensor) and not v.is_meta}
            self.tensors |= {(self.updates, GRADIENT): self._gradients, (self.updates, WEIGHT): weights}
            self._gradients = {}
            self.updates += 1
            trainer.should_stop |= self.updates in (self.last_step, trainer.max_steps)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self._metrics = dict(trainer.run_results.callback)

    def on_validation_batch_end(self, trainer: Any, module: Any, *_: Any, **__: Any) -> None:  # type: ignore[override]
        self.noisy |= drew_since(trainer.active_run.model.last_key, trainer.strategy.devices)

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        noise = trainer.active_run.noise
        shares = trainer.strategy.world.gather([] if noise is None else noise.untied, "`verify`")
        self.untied = [own for share in shares for own in share]

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        logged = {name: own for name, own in trainer.run_results.callback.items() if own is not self._metrics.get(name)}
        self.tensors[self.updates, METRIC] = {name: torch.as_tensor(own).clone() for name, own in logged.items()}
