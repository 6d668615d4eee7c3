"""The parity check, for the authors of strategy plugins."""

import copy
import tempfile
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from instep.strategies.base import Strategy
from instep.strategies.devices import DeviceSpec
from instep.strategies.errors import DivergenceError
from instep.strategies.registry import by_name

from .constraints.constraint import Constraint
from .module import Module
from .trainer import Trainer

__all__ = ["check_strategy"]

_TOLERANCE = 1e-10
_SAMPLES, _BATCH = 29, 7  # uneven shares, and a last batch of one sample
_BOUND, _RATE, _DAMPING, _CLIP = 0.01, 0.5, 2.0, 0.5


class _Model(Module):
    """A small regression with an unused layer, and if `constrained` a bound on its output."""

    def __init__(self, constrained: bool) -> None:
        super().__init__()
        self.first, self.second, self.unused = nn.Linear(3, 8), nn.Linear(8, 1), nn.Linear(1, 1)
        self.size = Constraint("<=", _BOUND, lr=_RATE, damping=_DAMPING) if constrained else None

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.second(self.first(x).tanh())
        return output

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        output = self.forward(batch[0])
        loss = (output - batch[1]).square().mean()
        return loss if self.size is None else loss + self.size(output.square())

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self.log("loss", (self(batch[0]) - batch[1]).square().mean())

    def predict_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return self.forward(batch[0])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.05)


def _plain_loop(model: _Model, x: Tensor, y: Tensor, batch: int, epochs: int) -> None:
    optimizer, multiplier = model.configure_optimizers(), 0.0
    for inputs, targets in list(zip(x.split(batch), y.split(batch), strict=True)) * epochs:
        output = model(inputs)
        loss = (output - targets).square().mean()
        if model.size is not None:
            violation = output.square().mean() - _BOUND
            loss = loss + (multiplier + _DAMPING * violation).clamp_min(0).square() / (2 * _DAMPING)
            multiplier = max(multiplier + _RATE * violation.item(), 0.0)
            model.size.multiplier.fill_(multiplier)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), _CLIP)
        optimizer.step()


def check_strategy(strategy: str | Strategy, devices: DeviceSpec | None = None, accelerator: str = "cpu") -> float:
    """Check a strategy against a plain torch loop, in float64. Returns the largest difference.

    It covers uneven and empty shares, clipping, an unused parameter, accumulation with a damped constraint,
    a resume, validation and prediction. Raises `instep.DivergenceError`, naming the check, if a result is off by
    more than 1e-10.

    Args:
        strategy: An instance, or a name.
        devices: As the Trainer's. By default those of two replicas.
        accelerator: As the Trainer's.
    """
    strategy = strategy if isinstance(strategy, Strategy) else by_name(strategy)
    if devices is None:
        devices = sum(map(len, strategy.assign([torch.device("cpu")] * 2 * strategy.devices_per_rank)))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        x, y = torch.randn(_SAMPLES, 3, dtype=torch.float64), torch.randn(_SAMPLES, 1, dtype=torch.float64)
        models = [_Model(constrained).double() for constrained in (False, True)]
    loader, differences = DataLoader(TensorDataset(x, y), _BATCH), {}

    def trainer(folder: str, **options: Any) -> Trainer:
        common: dict[str, Any] = {"precision": "64-true", "gradient_clip_val": _CLIP, "logger": False}
        own = Trainer(
            strategy=strategy, devices=devices, accelerator=accelerator, default_root_dir=folder, **common, **options
        )
        own.silent = True
        return own

    for accumulate, model in enumerate(models, 1):
        expected, case = copy.deepcopy(model), "with accumulation and a constraint" if model.size else "in a plain fit"
        _plain_loop(expected, x, y, _BATCH * accumulate, epochs=2)
        with tempfile.TemporaryDirectory() as folder:
            trainer(folder, max_epochs=1, accumulate_grad_batches=accumulate).fit(copy.deepcopy(model), loader)
            resumed = trainer(folder, max_epochs=2, accumulate_grad_batches=accumulate)
            resumed.fit(model, loader, loader, ckpt_path="last")
            for name, tensor in expected.state_dict().items():
                differences[f"`{name}` {case}"] = (tensor - model.state_dict()[name]).abs().max().item()
            if accumulate == 1:
                outputs = expected(x).detach()
                error = resumed.callback_metrics["loss"] - (outputs - y).square().mean()
                differences["the validation loss"] = abs(error.item())
                predicted = torch.cat(resumed.predict(model, loader) or [])
                differences["the predictions"] = (predicted - outputs).abs().max().item()
    for what, difference in differences.items():
        if not difference <= _TOLERANCE:
            raise DivergenceError(f"Under {strategy.name}, {what} is off by {difference:.2e} from a plain loop's.")
    return float(max(differences.values()))
