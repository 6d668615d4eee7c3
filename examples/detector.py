"""A small YOLO-like detector: permuted input, three output scales as a list, and terms with their own denominators."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import instep
from instep import optim

from .shapes import SIDE

STRIDES = (4, 8, 16)
ANCHORS = (8.0, 12.5, 17.5)  # a box belongs to the scale whose anchor is nearest to its side
OBJECT, X, Y, SIZE, CLASS = range(5)


def _block(inputs: int, outputs: int, stride: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.SiLU())


def encode(boxes: Tensor, scale: int) -> Tensor:
    """One scale's targets, as (sample, row, column, channel)."""
    kind, x, y, side = (column[:, None, None] for column in boxes.unbind(2))  # (sample, 1, 1, box)
    stride = STRIDES[scale]
    cells = torch.arange(SIDE // stride, device=boxes.device)
    dx, dy = x / stride - cells[:, None], y / stride - cells[:, None, None]
    nearest = (side[..., None] - boxes.new_tensor(ANCHORS)).abs().argmin(-1)
    here = (kind >= 0) & (nearest == scale) & (dx.floor() == 0) & (dy.floor() == 0)
    here = here & (here.cumsum(-1) == 1)
    channels = torch.broadcast_tensors(torch.ones_like(dx), dx, dy, (side.abs() / ANCHORS[scale]).log(), kind)
    return torch.stack([(channel * here).sum(-1) for channel in channels], dim=-1)


def decode(maps: list[Tensor]) -> list[Tensor]:
    """Each picture's detections, as rows of (class, x, y, side, score), without overlaps."""
    rows = []
    for out, stride, anchor in zip(maps, STRIDES, ANCHORS, strict=True):
        cells = torch.arange(out.shape[1], device=out.device)
        x, y = (out[..., X].sigmoid() + cells) * stride, (out[..., Y].sigmoid() + cells[:, None]) * stride
        columns = (out[..., CLASS] > 0).to(out), x, y, anchor * out[..., SIZE].exp(), out[..., OBJECT].sigmoid()
        rows.append(torch.stack(columns, dim=-1).flatten(1, 2))
    detections = []
    for found in torch.cat(rows, dim=1).cpu():
        found = found[found[:, 4] > 0.3]
        found = found[found[:, 4].argsort(descending=True)]
        detections.append(found[~(overlap(found, found) > 0.3).triu(1).any(0)])
    return detections


def overlap(first: Tensor, second: Tensor) -> Tensor:
    """The intersection over union of each pair of square boxes."""
    a, b = first[:, None], second[None]
    low = torch.maximum(a[..., 1:3] - a[..., 3:4] / 2, b[..., 1:3] - b[..., 3:4] / 2)
    high = torch.minimum(a[..., 1:3] + a[..., 3:4] / 2, b[..., 1:3] + b[..., 3:4] / 2)
    shared = (high - low).clamp_min(0).prod(-1)
    return shared / (a[..., 3].square() + b[..., 3].square() - shared)


class Detector(instep.Module):
    """A small one-stage detector, which predicts a class and a box for each cell of a grid."""

    def __init__(self, width: int = 16, optimizer: Any = None, scheduler: Any = None) -> None:
        super().__init__()
        self.save_hyperparameters("width")
        self.stem = _block(3, width, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(_block(inputs, 2 * width, 2), _block(2 * width, 2 * width, 1))
            for inputs in (width, 2 * width, 2 * width)
        )
        self.heads = nn.ModuleList(nn.Conv2d(2 * width, 5, 1) for _ in STRIDES)
        self.make_optimizer, self.make_scheduler = optimizer, scheduler

    def forward(self, pictures: Tensor) -> list[Tensor]:
        features, maps = self.stem(pictures.permute(0, 3, 1, 2)), []
        for stage, head in zip(self.stages, self.heads, strict=True):
            features = stage(features)
            maps.append(head(features).permute(0, 2, 3, 1).to(pictures.dtype))
        return maps

    def _loss(self, maps: list[Tensor], boxes: Tensor, stage: str) -> Tensor:
        out = torch.cat([own.flatten(1, 2) for own in maps], dim=1)
        target = torch.cat([encode(boxes, scale).flatten(1, 2) for scale in range(len(maps))], dim=1)
        found, wrong = target[..., OBJECT], functional.binary_cross_entropy_with_logits
        presence = wrong(out[..., OBJECT], found, reduction="none")
        place = (out[..., X : Y + 1].sigmoid() - target[..., X : Y + 1]).abs().sum(-1)
        details = place + 2 * (out[..., SIZE] - target[..., SIZE]).abs()
        details = details + wrong(out[..., CLASS], target[..., CLASS], reduction="none")
        # Ranks hold different numbers of objects, so their own means would not average to the batch's mean.
        loss = self.global_mean(presence + details, found) + 20 * self.global_mean(presence, 1 - found)
        self.log(f"{stage}/loss", loss, prog_bar=stage == "train")
        return loss

    def training_step(self, batch: list[Tensor], batch_idx: int) -> dict[str, Any]:
        maps = self(batch[0])
        return {"loss": self._loss(maps, batch[1], "train"), "maps": [own.detach() for own in maps]}

    def _score(self, batch: list[Tensor], stage: str) -> None:
        maps = self(batch[0])
        self._loss(maps, batch[1], stage)
        self._count(maps, batch[1], stage)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _count(self, maps: list[Tensor], boxes: Tensor, stage: str) -> None:
        """Log F1: twice the hits over the count of detections and objects. That count is its weight in the mean."""
        hits = count = 0
        for found, truth in zip(decode(maps), boxes.cpu(), strict=True):
            truth = truth[truth[:, 0] >= 0]
            hits += int(((overlap(found, truth) > 0.5) & (found[:, :1] == truth[:, 0])).any(0).sum())
            count += len(found) + len(truth)
        self.log(f"{stage}/f1", 2 * hits / max(count, 1), batch_size=count, prog_bar=True)

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self._score(batch, "val")

    def test_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self._score(batch, "test")

    def predict_step(self, batch: list[Tensor], batch_idx: int) -> list[Tensor]:
        detections: list[Tensor] = torch.compiler.disable(decode)(self(batch[0]))
        return detections

    def configure_optimizers(self) -> Any:
        return optim.configure(self, self.make_optimizer, self.make_scheduler)
