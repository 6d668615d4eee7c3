"""A classifier with a bound on each group's loss, on generated data in which a shortcut fails the rare groups."""

from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

SHARES = (0.9, 0.07, 0.03)
_SHORTCUT = (1.0, 0.0, -1.0)  # in each group, it follows the label, says nothing of it, or goes against it


def people(samples: int, shares: tuple[float, ...], seed: int) -> TensorDataset:
    """Two features, a label and a group. The first feature tells the label equally well in every group."""
    generator = torch.Generator().manual_seed(seed)
    groups = torch.multinomial(torch.tensor(shares), samples, replacement=True, generator=generator)
    labels = torch.randint(2, (samples,), generator=generator).float()
    centres = torch.stack([torch.ones(samples), 2 * torch.tensor(_SHORTCUT)[groups]], 1) * (2 * labels[:, None] - 1)
    return TensorDataset(centres + torch.randn(samples, 2, generator=generator), labels, groups)


class Groups(LightningDataModule):
    """Training data with the groups in their `SHARES`, so that many batches lack the rarest. Held-out data is even."""

    def __init__(self, samples: int = 16384, batch_size: int = 64) -> None:
        super().__init__()
        self.samples, self.batch_size = samples, batch_size

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(people(self.samples, SHARES, seed=0), self.batch_size, shuffle=True)

    def _held_out(self, seed: int) -> DataLoader[Any]:
        return DataLoader(people(self.samples // 2, (1.0,) * len(SHARES), seed), 8 * self.batch_size)

    def val_dataloader(self) -> DataLoader[Any]:
        return self._held_out(seed=1)

    def test_dataloader(self) -> DataLoader[Any]:
        return self._held_out(seed=2)

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._held_out(seed=2)


class GroupedClassifier(nn.Module):
    """Logistic regression, which does not see the group. Its terms are for `instep.Constrained`."""

    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(2, 1)

    def forward(self, batch: list[Tensor]) -> dict[str, Any]:
        features, labels, groups = batch
        logits = self.linear(features).squeeze(1)
        losses = nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
        members = groups[:, None] == torch.arange(len(SHARES), device=groups.device)
        return {"loss": losses, "accuracy": ((logits > 0) == labels).to(losses), "group_loss": (losses, members)}
