"""The models and data that every contender trains."""

import random
import time

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

BATCH = 64  # global


class Timed(nn.Module):
    """Stamps each training forward, so that all contenders are timed by the same clock."""

    def __init__(self, net):
        super().__init__()
        self.net, self.stamps = net, []

    def forward(self, x):
        self.stamps.append(time.perf_counter())
        return self.net(x)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(100, 64)
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True) for _ in range(2)))
        self.head = nn.Linear(64, 10)

    def forward(self, tokens):
        return self.head(self.layers(self.embedding(tokens)).mean(1))


class Generic(Dataset):
    """A data set that must be read sample by sample. With `seeds`, it seeds each sample itself, as instep does."""

    def __init__(self, tensors, seeds):
        self.x, self.y, self.seeds = *tensors, seeds

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        if self.seeds:
            torch.default_generator.manual_seed(index)
            np.random.seed(index + 1)
            random.seed(index + 2)
        return self.x[index], self.y[index]


def build(name, steps):
    """A fresh model, and data for `steps` steps whose labels can be learnt."""
    torch.manual_seed(0)
    labels = torch.randint(10, (steps * BATCH,))
    if name == "transformer":
        return Timed(Transformer()), TensorDataset(labels[:, None] * 10 + torch.randint(10, (len(labels), 32)), labels)
    x = torch.randn(10, 64)[labels] + torch.randn(len(labels), 64)
    if name == "cnn":
        convolutions = nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1), nn.ReLU()
        return Timed(nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(2048, 10))), TensorDataset(
            x.view(-1, 1, 8, 8), labels
        )
    return Timed(nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))), TensorDataset(x, labels)
