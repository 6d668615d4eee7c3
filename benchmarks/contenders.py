"""One epoch of the same work, in each framework. Under torchrun they all join the process group that exists."""

import os
import tempfile

import accelerate
import cooper
import ignite.engine
import lightning
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from workloads import BATCH, Generic

import instep

RANKS, RANK = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
KIND = "cuda" if torch.cuda.device_count() >= RANKS else "cpu"
DEVICE = torch.device(KIND, RANK) if KIND == "cuda" else torch.device("cpu")
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
BOUND = 5.0


def per_rank(data):
    sampler = DistributedSampler(data) if RANKS > 1 else None
    return DataLoader(data, BATCH // RANKS, shuffle=sampler is None, sampler=sampler)


def replicated(model):
    return DistributedDataParallel(model.to(DEVICE)) if RANKS > 1 else model.to(DEVICE)


def step(model, optimizer, x, y):
    optimizer.zero_grad()
    cross_entropy(model(x.to(DEVICE)), y.to(DEVICE)).backward()
    optimizer.step()


def plain(model, data):
    model = replicated(model)
    optimizer = torch.optim.AdamW(model.parameters())
    for x, y in per_rank(data):
        step(model, optimizer, x, y)


def tuned(model, data):
    """One gather for each batch, and the fused optimiser."""
    model = replicated(model)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for rows in torch.randperm(len(data), generator=torch.Generator().manual_seed(0)).split(BATCH):
        batch = [tensor.index_select(0, rows.chunk(RANKS)[RANK]) for tensor in data.tensors]
        step(model, optimizer, *(tensor.to(DEVICE, non_blocking=True) for tensor in batch))


def with_ignite(model, data):
    model = replicated(model)
    optimizer = torch.optim.AdamW(model.parameters())
    ignite.engine.create_supervised_trainer(model, optimizer, cross_entropy, DEVICE).run(per_rank(data))


def with_fabric(model, data):
    fabric = lightning.Fabric(accelerator=KIND, devices=RANKS, strategy="ddp" if RANKS > 1 else "auto")
    fabric.launch()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
    for x, y in fabric.setup_dataloaders(per_rank(data)):
        optimizer.zero_grad()
        fabric.backward(cross_entropy(model(x), y))
        optimizer.step()


def with_accelerate(model, data):
    accelerator = accelerate.Accelerator(cpu=KIND == "cpu")
    assert accelerator.num_processes == RANKS
    loader = DataLoader(data, BATCH // RANKS, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    for x, y in loader:
        optimizer.zero_grad()
        accelerator.backward(cross_entropy(model(x), y))
        optimizer.step()


class Classifier(lightning.LightningModule):
    def __init__(self, model, constraint=None):
        super().__init__()
        self.model, self.constraint = model, constraint

    def training_step(self, batch, batch_idx):
        logits = self.model(batch[0])
        loss = cross_entropy(logits, batch[1])
        self.log("loss", loss)
        return loss if self.constraint is None else loss + self.constraint(logits.square().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def with_lightning(model, data):
    strategy = "ddp" if RANKS > 1 else "auto"
    trainer = lightning.Trainer(accelerator=KIND, devices=RANKS, strategy=strategy, max_epochs=1, **QUIET)
    trainer.fit(Classifier(model), per_rank(data))


def with_instep(model, data, constraint=None, **options):
    """The watchdog, exact weighting, the finite check and `self.log` are all on."""
    folder = tempfile.gettempdir()
    trainer = instep.Trainer(accelerator=KIND, devices=RANKS, max_epochs=1, default_root_dir=folder, **QUIET, **options)
    trainer.fit(Classifier(model, constraint), DataLoader(data, BATCH, shuffle=True))


def with_instep_on_gloo(model, data):
    os.environ["INSTEP_SHARED_MEMORY"] = "0"
    with_instep(model, data)
    del os.environ["INSTEP_SHARED_MEMORY"]


def with_cooper(model, data):
    class Problem(cooper.ConstrainedMinimizationProblem):
        def __init__(self):
            super().__init__()
            multiplier = cooper.multipliers.DenseMultiplier(num_constraints=1, device=DEVICE)
            self.size = cooper.Constraint(cooper.ConstraintType.INEQUALITY, multiplier=multiplier)

        def compute_cmp_state(self, x, y):
            logits = model(x.to(DEVICE))
            violation = cooper.ConstraintState(logits.square().mean() - BOUND)
            return cooper.CMPState(cross_entropy(logits, y.to(DEVICE)), {self.size: violation})

    problem = Problem()
    dual = torch.optim.SGD(problem.dual_parameters(), lr=1e-2, maximize=True)
    optimizer = cooper.optim.SimultaneousOptimizer(problem, torch.optim.AdamW(model.to(DEVICE).parameters()), dual)
    for x, y in per_rank(data):
        optimizer.roll(compute_cmp_state_kwargs={"x": x, "y": y})


PEERS = {"plain": plain, "tuned": tuned, "Ignite": with_ignite, "Fabric": with_fabric, "Accelerate": with_accelerate}
PEERS |= {"Lightning": with_lightning, "instep": with_instep}

RACES = {
    "mlp": PEERS | ({"instep, gloo alone": with_instep_on_gloo} if RANKS > 1 and KIND == "cpu" else {}),
    "cnn": PEERS,
    "transformer": PEERS,
}
if RANKS == 1:
    RACES["generic"] = {
        "plain": lambda model, data: plain(model, Generic(data.tensors, seeds=True)),
        "instep": lambda model, data: with_instep(model, Generic(data.tensors, seeds=False), fuse_optimizers=False),
    }
    RACES["constrained"] = {
        "Cooper": with_cooper,
        "instep": lambda model, data: with_instep(model, data, instep.Constraint("<=", BOUND)),
    }
else:
    if KIND == "cuda":
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl" if KIND == "cuda" else "gloo")
