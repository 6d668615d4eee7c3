"""Generated pictures of squares and discs, with their boxes."""

from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

SIDE, MOST_SHAPES = 32, 3


class Pictures(Dataset[tuple[Tensor, Tensor]]):
    """A picture as (height, width, colour), and rows of (class, x, y, side) in pixels; class -1 is padding."""

    def __init__(self, samples: int, seed: int, augment: bool = False) -> None:
        self.samples, self.seed, self.augment = samples, seed, augment

    def __len__(self) -> int:
        return self.samples

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        rng = np.random.default_rng([self.seed, index])
        picture = rng.uniform(0, 0.2, (SIDE, SIDE, 3)).astype(np.float32)
        boxes = np.full((MOST_SHAPES, 4), -1, np.float32)
        ys, xs = np.mgrid[:SIDE, :SIDE] + 0.5
        for row in range(rng.integers(1, MOST_SHAPES + 1)):
            side, disc = rng.uniform(6, 20), rng.integers(2)
            x, y = rng.uniform(side / 2, SIDE - side / 2, 2)
            apart = np.maximum(abs(boxes[:, 1] - x), abs(boxes[:, 2] - y)) > (boxes[:, 3] + side) / 2
            if (apart | (boxes[:, 0] < 0)).all():
                distance = np.hypot(xs - x, ys - y) if disc else np.maximum(abs(xs - x), abs(ys - y))
                picture[distance < side / 2] = rng.uniform(0.5, 1, 3)
                boxes[row] = disc, x, y, side
        if self.augment and torch.rand(()) < 0.5:
            picture, boxes[:, 1] = picture[:, ::-1].copy(), SIDE - boxes[:, 1]
        return torch.from_numpy(picture), torch.from_numpy(boxes)


class Shapes(LightningDataModule):
    """Generated pictures of shapes with their boxes, for the detector."""

    def __init__(self, samples: int = 1024, batch_size: int = 32, num_workers: int = 0) -> None:
        super().__init__()
        self.samples, self.batch_size, self.num_workers = samples, batch_size, num_workers

    def train_dataloader(self) -> DataLoader[Any]:
        pictures = Pictures(self.samples, seed=0, augment=True)
        return DataLoader(pictures, self.batch_size, shuffle=True, num_workers=self.num_workers)

    def _held_out(self, seed: int) -> DataLoader[Any]:
        return DataLoader(Pictures(max(self.samples // 8, 1), seed), self.batch_size, num_workers=self.num_workers)

    def val_dataloader(self) -> DataLoader[Any]:
        return self._held_out(seed=1)

    def test_dataloader(self) -> DataLoader[Any]:
        return self._held_out(seed=2)

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._held_out(seed=2)
