"""A bidirectional recurrent net whose two directions sit on two devices, with no `.to()` in its code."""

from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from .classifier import Classifier


class Sequences(LightningDataModule):
    """Each position's tag says whether the symbol before it is smaller than, equal to or larger than the one after.

    So neither direction can tag it alone.
    """

    def __init__(self, samples: int = 2000, length: int = 16, symbols: int = 8, batch_size: int = 50) -> None:
        super().__init__()
        held_out = max(samples // 8, 1)
        tokens = torch.randint(symbols, (samples + 2 * held_out, length), generator=torch.Generator().manual_seed(0))
        padded = nn.functional.pad(tokens, (1, 1))
        tags = (padded[:, :-2] - padded[:, 2:]).sign() + 1
        sizes = [samples, held_out, held_out]
        self.train, self.val, self.test = map(TensorDataset, tokens.split(sizes), tags.split(sizes))
        self.batch_size = batch_size

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.train, self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.val, self.batch_size)

    def test_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.test, self.batch_size)

    def predict_dataloader(self) -> DataLoader[Any]:
        return self.test_dataloader()


class Direction(nn.Module):
    """Reads a sequence one way: forwards, or if `backwards` from its end."""

    def __init__(self, symbols: int, hidden: int, layers: int, backwards: bool) -> None:
        super().__init__()
        self.embedding = nn.Embedding(symbols, hidden)
        self.cells = nn.ModuleList(nn.GRU(hidden, hidden, batch_first=True) for _ in range(layers))
        self.backwards = backwards

    def forward(self, tokens: Tensor) -> list[Tensor]:
        """Every layer's states, in the order of the tokens."""
        states = [self.embedding(tokens.flip(1) if self.backwards else tokens)]
        for cell in self.cells:
            states.append(cell(states[-1])[0])
        return [state.flip(1) if self.backwards else state for state in states[1:]]


class SplitBiRNN(Classifier):
    """Tags each position from two directions, which can sit on different devices."""

    def __init__(
        self, symbols: int = 8, hidden: int = 32, layers: int = 2, optimizer: Any = None, scheduler: Any = None
    ) -> None:
        super().__init__(optimizer, scheduler)
        self.save_hyperparameters("symbols", "hidden", "layers")
        self.head = nn.Sequential(nn.Linear(2 * layers * hidden, hidden // 2), nn.GELU(), nn.Linear(hidden // 2, 3))
        self.forwards = Direction(symbols, hidden, layers, backwards=False)
        self.backwards = Direction(symbols, hidden, layers, backwards=True)

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.head(torch.cat(self.forwards(tokens) + self.backwards(tokens), dim=2))
        return logits
