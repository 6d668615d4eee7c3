"""Handwritten digits of 8×8 pixels, and a classifier with no dropout or BatchNorm, so that runs can be compared.

The default data is the UCI set "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak),
as scikit-learn ships it.
"""

import os
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import instep

from .classifier import Classifier


class Digits(LightningDataModule):
    """The digits data. `path` is an optional .npz with `images` (64 values from 0 to 16 each) and `labels`."""

    def __init__(self, path: str | None = None, batch_size: int = 64, num_workers: int = 0) -> None:
        super().__init__()
        images, labels = _bundled() if path is None else _read(path)
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
        columns = torch.as_tensor(images).float().flatten(1)[order] / 16, torch.as_tensor(labels).long()[order]
        borders = [int(0.7 * len(order)), int(0.85 * len(order))]
        self.train, self.val, self.test = map(TensorDataset, *(column.tensor_split(borders) for column in columns))
        self.batch_size, self.num_workers = batch_size, num_workers

    def _loader(self, data: TensorDataset, shuffle: bool = False) -> DataLoader[Any]:
        return DataLoader(data, self.batch_size, shuffle, num_workers=self.num_workers)

    def train_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.train, shuffle=True)

    def val_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.val)

    def test_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.test)

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.test)


def _bundled() -> tuple[Any, Any]:
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    return images, labels


def _read(path: str) -> tuple[Any, Any]:
    if not os.path.isfile(path):
        raise instep.ConfigError(f"data.path: there is no file {os.path.abspath(path)}.")
    try:
        with np.load(path) as file:
            return file["images"].reshape(len(file["labels"]), 64), file["labels"]
    except (KeyError, ValueError, TypeError) as error:
        raise instep.ConfigError(f"{path} must be an .npz with `images` of 8×8 pixels and `labels`: {error}") from None


class DigitClassifier(Classifier):
    """An MLP over a digit's 64 pixels."""

    def __init__(self, hidden: int = 128, optimizer: Any = None, scheduler: Any = None) -> None:
        super().__init__(optimizer, scheduler)
        self.save_hyperparameters("hidden")
        self.net = nn.Sequential(
            nn.Linear(64, hidden), nn.GELU(), nn.Linear(hidden, hidden), nn.GELU(), nn.Linear(hidden, 10)
        )

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.net(images)
        return logits
