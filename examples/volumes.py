"""Embedding the sliding windows of a 3D volume that need not fit in memory."""

import math
import os
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import instep


class SlidingWindows(Dataset[tuple[dict[str, Tensor], int]]):
    """The windows of `volume`. Window `index` starts at `corner(index)`. The last on each axis ends at the edge."""

    def __init__(self, volume: Any, window: int, stride: int) -> None:
        if volume.ndim != 3 or min(volume.shape) < window or stride < 1:
            raise instep.ConfigError(
                f"The volume has shape {volume.shape}. It needs three axes of at least data.window={window}, "
                f"and data.stride={stride} must be at least 1."
            )
        self.volume, self.window = volume, window
        self.starts = [[*range(0, size - window, stride), size - window] for size in volume.shape]

    def __len__(self) -> int:
        return math.prod(map(len, self.starts))

    def corner(self, index: int) -> list[int]:
        positions = np.unravel_index(index, [len(own) for own in self.starts])
        return [own[position] for own, position in zip(self.starts, positions, strict=True)]

    def __getitem__(self, index: int) -> tuple[dict[str, Tensor], int]:
        block = self.volume[tuple(slice(start, start + self.window) for start in self.corner(index))]
        return {"volume": torch.from_numpy(np.array(block, dtype=np.float32))[None]}, index


class Windows(LightningDataModule):
    """The windows of the .npy volume at `path`, which is memory-mapped. Without one, `size`³ values are generated."""

    def __init__(
        self,
        path: str | None = None,
        size: int = 96,
        window: int = 16,
        stride: int = 8,
        batch_size: int = 16,
        num_workers: int = 0,
    ) -> None:
        super().__init__()
        self.windows = SlidingWindows(_generate(size) if path is None else _map(path), window, stride)
        self.batch_size, self.num_workers = batch_size, num_workers

    def predict_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.windows, self.batch_size, num_workers=self.num_workers)


def _generate(size: int) -> Any:
    z, y, x = (axis.astype(np.float32) for axis in np.ogrid[:size, :size, :size])
    return np.sin(x / 5 + z / 11) * np.cos(y / 7) + np.sin(z * y / 300)


def _map(path: str) -> Any:
    if not os.path.isfile(path):
        raise instep.ConfigError(f"data.path: there is no file {os.path.abspath(path)}.")
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise instep.ConfigError(
            f"{path} is not an .npy array of numbers ({error}). Write it with `np.save`."
        ) from None


class VolumeEmbedder(instep.Module):
    """A small 3D CNN that embeds each window. Its weights are random unless `ckpt_path` gives trained ones."""

    def __init__(self, width: int = 8, features: int = 32) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.convolutions = nn.Sequential(
            nn.Conv3d(1, width, 3, 2, 1), nn.GELU(), nn.Conv3d(width, 2 * width, 3, 2, 1), nn.GELU()
        )
        self.projection = nn.Linear(2 * width, features)

    def forward(self, volumes: Tensor) -> Tensor:
        pooled = self.convolutions(volumes).mean((2, 3, 4))
        return nn.functional.normalize(self.projection(pooled).to(volumes.dtype))

    def predict_step(self, batch: tuple[dict[str, Tensor], Tensor], batch_idx: int) -> dict[str, Tensor]:
        inputs, index = batch
        return {"embedding": self(inputs["volume"]), "index": index}
