"""Small programs in the styles of real projects. Each must give a plain loop's result, or say why it cannot."""

import copy
import dataclasses
import itertools
import time
import weakref
from collections import defaultdict, deque
from functools import partial

import numpy as np
import torch
from kit import BySGD, loader, pairs
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, default_collate

PROGRAMS = []
F64 = torch.float64


class Program(BySGD):
    loud = {}
    """By strategy: what a warning or ConfigError must say, where the right result cannot be had."""
    also = ()
    """Strategies beyond the usual four."""

    def __init_subclass__(cls):
        PROGRAMS.append(cls)

    def __init__(self):
        torch.manual_seed(0)
        super().__init__()
        self.data = loader(22, 6)
        self.build()

    def build(self):
        pass

    def train_dataloader(self):
        return self.data

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def outcome(self):
        """What is compared, beside the weights."""
        return {}


def by_hand(model, epochs):
    model.setup("fit")
    model.optimizer = optimizer = model.configure_optimizers()
    model.on_fit_start()
    for _ in range(epochs):
        model.on_train_epoch_start()
        for index, batch in enumerate(model.train_dataloader()):
            model.on_train_batch_start(batch, index)

            def closure(batch=batch):
                optimizer.zero_grad()
                (loss := model.loss(batch)).backward()
                model.on_after_backward()
                return loss

            optimizer.step(closure)
            model.on_train_batch_end({}, batch, index)
        model.on_train_epoch_end()
    model.on_train_end()
    return model


# Hooks and attributes on parameters.


class MaskedGradient(Program):
    def build(self):
        weight, mask = self.net[0].weight, torch.arange(24).view(6, 4) % 2
        weight.data.mul_(mask)
        weight.register_hook(lambda gradient: gradient * mask)


class ClampedGradient(Program):
    also = ("fsdp_blocks",)

    def on_fit_start(self):
        for parameter in self.parameters():
            parameter.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))


class HookAfterAccumulation(Program):
    def build(self):
        def halve(parameter):
            parameter.grad.mul_(0.5)

        self.net[2].weight.register_post_accumulate_grad_hook(halve)


class RatesOnParameters(Program):
    """As in S4 and timm."""

    def build(self):
        self.net[0].weight.rate = 0.2
        self.net[2].bias.rate = 0.0

    def configure_optimizers(self):
        return torch.optim.SGD([{"params": [p], "lr": getattr(p, "rate", 0.05)} for p in self.parameters()])


class Slow(nn.Parameter):
    pass


class ParameterSubclass(Program):
    def build(self):
        self.net[0].weight = Slow(self.net[0].weight.data)
        self.slow = {name for name, p in self.named_parameters() if isinstance(p, Slow)}

    def outcome(self):
        return {"kept": isinstance(self.net[0].weight, Slow)}


class GroupsKeptInLists(Program):
    def build(self):
        self.decayed = [p for p in self.parameters() if p.ndim > 1]
        self.others = [p for p in self.parameters() if p.ndim == 1]

    def loss(self, batch):
        return super().loss(batch) + 0.01 * sum(p.abs().sum() for p in self.decayed)

    def configure_optimizers(self):
        return torch.optim.SGD([{"params": self.decayed, "weight_decay": 0.1}, {"params": self.others}], lr=0.05)


class OptimiserBuiltInInit(Program):
    def build(self):
        self.own = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)

    def configure_optimizers(self):
        return self.own

    def outcome(self):
        return {"momentum": self.own.state[self.net[0].weight]["momentum_buffer"]}


# Reparametrised layers.


class WeightNorm(Program):
    def build(self):
        parametrizations.weight_norm(self.net[0])


class SpectralNorm(Program):
    def build(self):
        parametrizations.spectral_norm(self.net[0])


class LowRank(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Parameter(torch.randn(2, 4, dtype=F64)), nn.Parameter(torch.zeros(6, 2, dtype=F64))

    def forward(self, weight):
        return weight + self.up @ self.down


class LoraMergedAtTheEnd(Program):
    def build(self):
        self.net[0].weight.requires_grad_(False)
        parametrize.register_parametrization(self.net[0], "weight", LowRank())

    def outcome(self):
        parametrize.remove_parametrizations(self.net[0], "weight")
        return {"merged": self.net[0].weight}


class Pruned(Program):
    def build(self):
        prune.l1_unstructured(self.net[0], "weight", amount=0.5)


class PrunedEachEpoch(Program):
    loud = {"fsdp": "shard"}

    def on_train_epoch_end(self):
        prune.l1_unstructured(self.net[0], "weight", amount=0.2)


class LazyHead(Program):
    def build(self):
        self.net[2] = nn.LazyLinear(1, dtype=F64)
        self.net[2].reset_parameters = partial(constant_weights, self.net[2])


def constant_weights(layer):
    for parameter in layer.parameters():
        nn.init.constant_(parameter, 0.1)


# Averages and teachers.


class Shadow:
    def __init__(self, parameters):
        self.values = [p.detach().clone() for p in parameters]

    def update(self, parameters):
        for value, p in zip(self.values, parameters, strict=True):
            value.lerp_(p.detach(), 0.5)


class AverageInAHelper(Program):
    loud = {"fsdp": "shard"}

    def build(self):
        self.shadow = Shadow(self.parameters())

    def on_train_batch_end(self, *_):
        self.shadow.update(self.parameters())

    def outcome(self):
        return dict(enumerate(self.shadow.values))


class Averager(nn.Module):
    """As in EMA packages: its `__new__` takes arguments, and it holds the weights by weak references."""

    def __new__(cls, model):
        return super().__new__(cls)

    def __init__(self, model):
        super().__init__()
        self.copy = copy.deepcopy(model).requires_grad_(False)
        self.sources = [weakref.ref(parameter) for parameter in model.parameters()]

    def update(self):
        for average, source in zip(self.copy.parameters(), self.sources, strict=True):
            average.lerp_(source().detach(), 0.5)


class AverageFromAPackage(Program):
    def build(self):
        self.averager = Averager(self.net)

    def on_train_batch_end(self, *_):
        self.averager.update()


class AverageMadeAtTheStart(Program):
    """As timm's ModelEma: a copy in a holder that is no submodule, updated through the state dicts."""

    def on_fit_start(self):
        self.holder = [copy.deepcopy(self.net).eval()]

    def on_train_batch_end(self, *_):
        for average, value in zip(self.holder[0].state_dict().values(), self.net.state_dict().values(), strict=True):
            average.copy_(0.9 * average + 0.1 * value)

    def outcome(self):
        return self.holder[0].state_dict()


class AverageSwappedIn(Program):
    def build(self):
        self.average = AveragedModel(self.net, multi_avg_fn=get_ema_multi_avg_fn(0.5))

    def configure_optimizers(self):
        return torch.optim.SGD(self.net.parameters(), lr=0.05)

    def on_train_batch_end(self, *_):
        self.average.update_parameters(self.net)

    def on_train_end(self):
        self.net = self.average


class MomentumTeacherInTheStep(Program):
    """As in MoCo."""

    also = ("fsdp_blocks",)

    def build(self):
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    def loss(self, batch):
        for student, teacher in zip(self.net.parameters(), self.teacher.parameters(), strict=True):
            teacher.data = teacher.data * 0.7 + student.data * 0.3
        return super().loss(batch) + (self(batch[0]) - self.teacher(batch[0])).square().mean()


class WeightsClippedAfterEachStep(Program):
    """As in WGAN."""

    def on_train_batch_end(self, *_):
        for parameter in self.parameters():
            parameter.data = parameter.data.clamp(-0.3, 0.3)


class ScaleClampedInForward(Program):
    """As CLIP's logit scale."""

    def build(self):
        self.scale = nn.Parameter(torch.full((1,), 2.0, dtype=F64))

    def forward(self, x):
        self.scale.data.clamp_(max=0.5)
        return self.net(x) * self.scale


class BestWeightsPutBack(Program):
    def on_train_epoch_end(self):
        if not hasattr(self, "best"):
            self.best = copy.deepcopy(self.state_dict())

    def on_train_end(self):
        self.load_state_dict(self.best)


class BestWeightsKeptInValidation(Program):
    def val_dataloader(self):
        return self.data

    def on_validation_end(self):
        self.best = {name: value.clone() for name, value in self.state_dict().items()}

    def outcome(self):
        return getattr(self, "best", self.state_dict())


class Codebook(Program):
    """As in VQ-VAE: a buffer follows the batch's own mean."""

    loud = dict.fromkeys(("dp", "ddp", "fsdp"), "centre")

    def build(self):
        self.register_buffer("centre", torch.zeros(4, dtype=F64))

    def forward(self, x):
        self.centre.lerp_(x.mean(0), 0.1)
        return self.net(x - self.centre)


class CentreFromTheGlobalMean(Program):
    """As in DINO."""

    def build(self):
        self.register_buffer("centre", torch.zeros(4, dtype=F64), persistent=False)

    def forward(self, x):
        self.centre = self.centre.lerp(self.global_mean(x), 0.1)
        return self.net(x - self.centre)

    def outcome(self):
        return {"centre": self.centre}


class QueueOfGatheredKeys(Program):
    def build(self):
        self.queue = deque(maxlen=3)

    def loss(self, batch):
        self.queue = deque([*self.queue, self.all_gather(batch[0])], maxlen=3)
        return super().loss(batch) + 0.1 * self(torch.cat(list(self.queue))).square().mean()

    def outcome(self):
        return dict(enumerate(self.queue))


# State in helpers.


@dataclasses.dataclass(slots=True)
class Schedule:
    beta: float = 0.0
    history: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(2))


class AnnealedInHelpers(Program):
    def build(self):
        self.net.schedule = Schedule()
        self.same_schedule = self.net.schedule
        self.events = defaultdict(list)

    def loss(self, batch):
        return super().loss(batch) + self.net.schedule.beta * self(batch[0]).square().mean()

    def on_train_epoch_end(self):
        self.same_schedule.beta += 0.25
        self.same_schedule.history[len(self.events["ends"])] = 7
        self.events["ends"].append(self.same_schedule.beta)

    def outcome(self):
        schedule = self.net.schedule
        same = schedule is self.same_schedule
        return {"beta": schedule.beta, "history": schedule.history, "ends": self.events["ends"], "same": same}


class SamplesCounted(Program):
    loud = dict.fromkeys(("dp", "ddp", "fsdp"), "positives")

    def build(self):
        self.positives = 0

    def loss(self, batch):
        self.positives += int((batch[0] > 0).sum())
        return super().loss(batch)

    def outcome(self):
        return {"positives": self.positives}


class WarmUpBySamplesSeen(Program):
    loud = dict.fromkeys(("dp", "ddp", "fsdp"), "`model.seen` seems to count samples")

    def build(self):
        self.seen = 0

    def loss(self, batch):
        self.seen += len(batch[0])
        return super().loss(batch) * min(1, self.seen / 20)


class StepsAndGatheredSamplesCounted(Program):
    def build(self):
        self.steps = self.seen = 0

    def loss(self, batch):
        self.steps += 1
        self.seen += int(self.all_gather(len(batch[0])).sum())
        return super().loss(batch) / self.steps

    def outcome(self):
        return {"steps": self.steps, "seen": self.seen}


class RatioFromOwnGenerator(Program):
    loud = {"dp": "`model.rng`"}

    def build(self):
        self.rng = np.random.default_rng(0)

    def loss(self, batch):
        return super().loss(batch) * self.rng.uniform()

    def outcome(self):
        return {"next": self.rng.uniform()}


class SecondLoaderCycled(Program):
    """As in FixMatch."""

    loud = {"dp": "`model.unlabelled`"}

    def on_fit_start(self):
        self.unlabelled = itertools.cycle(pairs(12).tensors[0].split(4))

    def loss(self, batch):
        return super().loss(batch) + self(next(self.unlabelled)).square().mean()


class TensorsOutsideTheModel(Program):
    """As SAC's temperature, and heads in a plain list."""

    def build(self):
        self.log_alpha = torch.zeros((), dtype=F64, requires_grad=True)
        self.heads = [nn.Linear(4, 1, dtype=F64)]

    def loss(self, batch):
        return super().loss(batch) * self.log_alpha.exp() + (self.heads[0](batch[0]) - batch[1]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD([*self.parameters(), self.log_alpha, *self.heads[0].parameters()], lr=0.05)

    def outcome(self):
        return {"log_alpha": self.log_alpha, **self.heads[0].state_dict()}


MISSING = object()


class Sentinel(Program):
    def build(self):
        self.factor = MISSING

    def on_train_start(self):
        self.started = time.time()

    def loss(self, batch):
        return super().loss(batch) * (0.5 if self.factor is MISSING else 1)


class HeadBuiltInSetup(Program):
    def setup(self, stage):
        self.net[2] = nn.Linear(6, 1, dtype=F64)
        constant_weights(self.net[2])


class ThawedAfterAnEpoch(Program):
    loud = {"fsdp": "thawed"}

    def build(self):
        self.net[0].requires_grad_(False)

    def on_train_epoch_end(self):
        self.net[0].requires_grad_(True)

    def outcome(self):
        return {"trainable": self.net[0].weight.requires_grad}


class SamplesDrawnAtTheEpochsEnd(Program):
    loud = {"fsdp": "shard"}

    def on_train_epoch_end(self):
        self.samples = self(torch.ones(2, 4, dtype=F64)).detach()

    def outcome(self):
        return {"samples": self.samples}


# Forward hooks, and unusual backwards.


class FeaturesFromAMethod(Program):
    def build(self):
        self.net[0].register_forward_hook(self.keep)

    def keep(self, module, inputs, output):
        self.features = output

    def loss(self, batch):
        loss = super().loss(batch) + self.features.square().mean()
        del self.features
        return loss


class FeaturesInADict(Program):
    def build(self):
        self.taps = {}
        for name, layer in self.net.named_children():
            layer.register_forward_hook(lambda _, __, output, name=name: self.taps.update({name: output}))

    def loss(self, batch):
        return super().loss(batch) + self.taps["1"].square().mean()

    def on_train_end(self):
        self.taps.clear()


class AdapterInAClosure(Program):
    def build(self):
        self.adapter = adapter = nn.Linear(6, 6, dtype=F64)
        self.net[0].register_forward_hook(lambda _, __, output: output + adapter(output))


class SharedLayerCheckpointed(Program):
    also = ("fsdp_blocks",)

    def build(self):
        self.shared = nn.Linear(6, 6, dtype=F64)

    def forward(self, x):
        hidden = self.net[0](x)
        for _ in range(2):
            hidden = checkpoint(self.shared, hidden, use_reentrant=True).tanh()
        return self.net[2](hidden)


class GradientPenalty(Program):
    also = ("fsdp_blocks",)
    loud = {"fsdp_blocks": "block"}

    def loss(self, batch):
        x = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(self(x).sum(), x, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean()


class AdversarialInputs(Program):
    def loss(self, batch):
        x = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(super().loss((x, batch[1])), x)
        return super().loss((batch[0] + 0.1 * slope.sign(), batch[1]))


class TiedAndRecurrent(Program):
    def build(self):
        self.rnn = nn.GRU(4, 4, batch_first=True, dtype=F64)
        self.back = nn.Linear(4, 6, dtype=F64)
        self.back.weight = self.net[0].weight

    def forward(self, x):
        self.rnn.flatten_parameters()
        start = next(self.parameters()).new_zeros(1, len(x), 4)
        hidden = self.rnn(x[:, None].expand(-1, 3, -1), start)[0][:, -1]
        return self.net[2](self.net[0](hidden) * self.back(x))

    def outcome(self):
        return {"tied": self.back.weight is self.net[0].weight}


class GradientsCentred(Program):
    def on_after_backward(self):
        for parameter in self.parameters():
            if parameter.ndim > 1:
                parameter.grad = parameter.grad - parameter.grad.mean(1, keepdim=True)


# Optimisers.


class Sharp(torch.optim.SGD):
    """SAM. It climbs along the gradient, and descends with the gradient found there."""

    def step(self, closure=None):
        parameters, closure = self.param_groups[0]["params"], torch.enable_grad()(closure)
        loss = closure()
        with torch.no_grad():
            climbs = [0.1 * p.grad for p in parameters]
            for p, climb in zip(parameters, climbs, strict=True):
                p.data += climb
            closure()
            for p, climb in zip(parameters, climbs, strict=True):
                p -= climb + self.param_groups[0]["lr"] * p.grad
        return loss


class SharpnessAware(Program):
    def configure_optimizers(self):
        return Sharp(self.parameters(), lr=0.05)


class Lookahead(torch.optim.SGD):
    def step(self, closure=None):
        loss = super().step(closure)
        for p in self.param_groups[0]["params"]:
            slow = self.state[p].setdefault("slow", torch.zeros_like(p))
            p.data.copy_(slow.lerp_(p.data, 0.8))
        return loss


class LookingAhead(Program):
    def configure_optimizers(self):
        return Lookahead(self.parameters(), lr=0.05)


# Data.


class Damaged(Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return None if index in (0, 1, 6, 7, 8, 20) else pairs(24)[index]


def without_damaged(rows):
    return default_collate([row for row in rows if row is not None])


class CollateDropsSamples(Program):
    also = ("fsdp_blocks",)

    def build(self):
        self.data = DataLoader(Damaged(), 6, collate_fn=without_damaged)


class Crops(Dataset):
    """As in MONAI: each sample is a list of crops."""

    def __len__(self):
        return 10

    def __getitem__(self, index):
        x, y = pairs(10)[index]
        return [(x * (crop + 1), y) for crop in range(1 + index % 3)]


class CollateAddsRows(Program):
    def build(self):
        self.data = DataLoader(Crops(), 4, collate_fn=lambda lists: default_collate([c for own in lists for c in own]))


def mixup(rows):
    x, y = default_collate(rows)
    return 0.7 * x + 0.3 * x.flip(0), 0.7 * y + 0.3 * y.flip(0)


class MixupInTheCollate(Program):
    loud = dict.fromkeys(("ddp", "fsdp"), "`mixup` mixes samples")

    def build(self):
        self.data = loader(22, 6, collate_fn=mixup)


class CollateSorts(Program):
    def build(self):
        self.data = loader(22, 6, collate_fn=lambda rows: default_collate(sorted(rows, key=lambda row: row[1].item())))


class CurriculumOfIndices(Program):
    def build(self):
        self.data = DataLoader(Subset(pairs(30), range(6)), 6)
        self.level = 0

    def on_train_epoch_start(self):
        self.level += 1
        self.data.dataset.indices = list(range(30 - 11 * self.level, 30))


class CollateSwitchedOff(Program):
    """As timm turns mixup off for the last epochs."""

    def build(self):
        self.data = DataLoader(ConcatDataset([pairs(10), pairs(12)]), 6, num_workers=1)
        self.data.collate_fn = lambda rows: [2 * column for column in default_collate(rows)]

    def on_train_epoch_end(self):
        self.data.collate_fn = default_collate


class Scaled(Dataset):
    def __init__(self):
        self.scale = torch.ones(1, dtype=F64).share_memory_()

    def __len__(self):
        return 12

    def __getitem__(self, index):
        x, y = pairs(12)[index]
        return x * self.scale, y


class SharedMemoryTellsTheWorkers(Program):
    def build(self):
        self.data = DataLoader(Scaled(), 6, num_workers=1, persistent_workers=True)

    def on_train_epoch_end(self):
        self.data.dataset.scale.mul_(0.5)

    def outcome(self):
        return {"scale": self.data.dataset.scale}
