"""A small transformer as people write one, and the meshes that it is trained on."""

import math
import os
import warnings
from itertools import product
from pathlib import Path

import torch
from kit import assert_same, plain, trainer
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import instep
from instep.strategies import FSDP

PLAN = {
    "net.blocks.*.attention.[qkv]": "colwise",
    "net.blocks.*.attention.out": "rowwise",
    "net.blocks.*.mlp.0": "colwise",
    "net.blocks.*.mlp.3": "rowwise",
}
MESHES = [mesh for mesh in product(range(1, 5), repeat=3) if 1 < math.prod(mesh) <= 4]
"""Replicas, shards and tensor-parallel ranks."""


class Attention(nn.Module):
    def __init__(self, heads, dropout):
        super().__init__()
        self.n_heads, self.dropout = heads, dropout
        self.q, self.k, self.v, self.out = (nn.Linear(12, 12) for _ in range(4))

    def forward(self, x):
        q, k, v = (own(x).view(*x.shape[:2], self.n_heads, -1).transpose(1, 2) for own in (self.q, self.k, self.v))
        mixed = functional.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout * self.training, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, heads, dropout):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(12), Attention(heads, dropout)
        self.mlp = nn.Sequential(nn.Linear(12, 36), nn.GELU(), nn.Dropout(dropout), nn.Linear(36, 12))

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.mlp(x)


class Net(nn.Module):
    """With a tied weight, a scalar, an odd size, and a buffer that no checkpoint holds."""

    def __init__(self, heads=4, dropout=0.0):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 12), nn.Linear(12, 11, bias=False)
        self.head.weight = self.embedding.weight
        self.blocks = nn.ModuleList(Block(heads, dropout) for _ in range(2))
        self.temperature = nn.Parameter(torch.tensor(0.3))
        self.register_buffer("positions", torch.arange(60, dtype=torch.float32).view(5, 12).sin(), persistent=False)

    def forward(self, ids):
        x = self.embedding(ids) + self.positions
        for block in self.blocks:
            x = block(x)
        return self.head(x) * self.temperature


class Tiny(instep.Module):
    def __init__(self, **options):
        super().__init__()
        self.net = Net(**options).double()

    def errors(self, ids):
        return functional.cross_entropy(self.net(ids[:, :-1]).mT, ids[:, 1:], reduction="none").mean(1)

    def loss(self, ids):
        return self.errors(ids).mean()

    def training_step(self, batch, batch_idx):
        self.log("train/loss", loss := self.loss(batch), on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.loss(batch))

    def predict_step(self, batch):
        return self.net(batch[:, :-1])

    def configure_optimizers(self):
        return torch.optim.SGD([own for own in self.parameters() if own.requires_grad], lr=0.1, momentum=0.9)


class Pretrained(Tiny):
    source = "net.safetensors"

    def initial_weights(self):
        return {"net": self.source}


def weights_of(module):
    """As safetensors takes them: a tied weight under its first name only."""
    return {name: own.detach().clone() for name, own in module.named_parameters()}


def empty(kind=Tiny, *args, **options):
    with instep.empty_weights():
        return kind(*args, **options)


def pretrained(kind=Pretrained, **options):
    """An empty model, and a whole one with the weights that it is to load."""
    torch.manual_seed(5)
    whole = kind(**options)
    save_file(weights_of(whole.net), "net.safetensors")
    return empty(kind, **options), whole


def texts(count=23, batch=7):
    return DataLoader(torch.randint(11, (count, 6), generator=torch.Generator().manual_seed(count)), batch)


def on_mesh(mesh, strategy=None, **options):
    replicas, shards, columns = mesh
    own = {"blocks": ["Block"], "replicas": replicas, "tensor_parallel": columns, "tensor_plan": PLAN}
    return trainer(FSDP(**own | (strategy or {})), replicas * shards * columns, **options)


def is_mapped(tensor):
    """Whether its memory is that of a file on disk."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(own, 16) for own in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return ".weights." in line
    return False


def resume_past_a_damaged_part():
    """For ranks that torchrun has started. Each builds the model from a seed of its own, and checks its own parts."""

    def fit(epochs, **options):
        torch.seed()
        own = on_mesh((1, 2, 1), max_epochs=epochs, default_root_dir="sharded", enable_checkpointing=True)
        own.fit(model := empty(), texts(), **options)
        return model

    start, model = fit(0), fit(2)
    assert is_mapped(model.net.head.weight)
    assert_same(model, plain(start, texts(), epochs=2))
    if torch.distributed.get_rank() == 0:
        os.truncate(max(Path("sharded/checkpoints/last.ckpt").glob("*.part")), 100)
    torch.distributed.barrier()
    with warnings.catch_warnings(record=True) as said:
        assert_same(fit(3, ckpt_path="last"), plain(start, texts(), epochs=3))
    assert "Falling back on" in str(said[0].message)
    assert "epoch000" in str(said[0].message)
