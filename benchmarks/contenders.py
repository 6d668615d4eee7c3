"""One epoch of the same work, in each framework. Under torchrun they all join the process group that exists."""

import os
import tempfile
from functools import partial
from importlib.util import find_spec

import lightning
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler, TensorDataset

import instep
from instep.strategies import DDP, Strategy

RANKS, RANK = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
KIND = os.environ.get("BENCH_DEVICE", "cpu")
DEVICE = torch.device("cpu") if KIND == "cpu" else torch.device(KIND, RANK)
BF16 = os.environ.get("BENCH_PRECISION") == "bf16-mixed"
OPTIONS = {"accelerator": KIND, "devices": RANKS, "precision": "bf16-mixed" if BF16 else "32-true"}
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
BOUND = 5.0


def per_rank(work, **options):
    sampler = DistributedSampler(work.data) if RANKS > 1 else None
    return work.loader(RANKS, shuffle=sampler is None, sampler=sampler, **options)


def replicated(model):
    return DistributedDataParallel(model.to(DEVICE)) if RANKS > 1 else model.to(DEVICE)


def loss_of(model, x, y):
    if not BF16:
        return cross_entropy(model(x), y)
    with torch.autocast(KIND, torch.bfloat16):
        return cross_entropy(model(x), y)


def loop(model, optimizer, batches, non_blocking=False):
    for x, y in batches:
        optimizer.zero_grad()
        loss_of(model, x.to(DEVICE, non_blocking=non_blocking), y.to(DEVICE, non_blocking=non_blocking)).backward()
        optimizer.step()


def plain(work):
    """The loop that people write. It seeds no sample."""
    model = replicated(work.model)
    loop(model, work.optimizer(model), per_rank(work))


def tuned(work):
    """The fused optimiser, copies that do not wait, and one gather for each batch of a TensorDataset."""
    model, batches = replicated(work.model), per_rank(work, pin_memory=KIND != "cpu")
    if isinstance(work.data, TensorDataset):
        order = torch.randperm(len(work.data), generator=torch.Generator().manual_seed(0)).split(work.batch)
        batches = ([own.index_select(0, rows.chunk(RANKS)[RANK]) for own in work.data.tensors] for rows in order)
    loop(model, work.optimizer(model, fused=True), batches, non_blocking=True)


def with_ignite(work):
    import ignite.engine

    model, mode = replicated(work.model), "amp" if BF16 else None
    engine = ignite.engine.create_supervised_trainer(model, work.optimizer(model), cross_entropy, DEVICE, amp_mode=mode)
    engine.run(per_rank(work))


def with_fabric(work):
    fabric = lightning.Fabric(strategy="ddp" if RANKS > 1 else "auto", **OPTIONS)
    fabric.launch()
    model, optimizer = fabric.setup(work.model, work.optimizer(work.model))
    for x, y in fabric.setup_dataloaders(per_rank(work)):
        optimizer.zero_grad()
        fabric.backward(cross_entropy(model(x), y))
        optimizer.step()


def with_accelerate(work):
    import accelerate

    accelerator = accelerate.Accelerator(cpu=KIND == "cpu", mixed_precision="bf16" if BF16 else "no")
    assert accelerator.num_processes == RANKS
    loader = work.loader(RANKS, shuffle=True)
    model, optimizer, loader = accelerator.prepare(work.model, work.optimizer(work.model), loader)
    for x, y in loader:
        optimizer.zero_grad()
        accelerator.backward(cross_entropy(model(x), y))
        optimizer.step()


class Classifier(lightning.LightningModule):
    def __init__(self, work, constraint=None):
        super().__init__()
        self.model, self.constraint, self.rate = work.model, constraint, work.rate

    def training_step(self, batch, batch_idx):
        logits = self.model(batch[0])
        loss = cross_entropy(logits, batch[1])
        self.log("loss", loss)
        return loss if self.constraint is None else loss + self.constraint(logits.square().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.rate)


def with_lightning(work):
    trainer = lightning.Trainer(strategy="ddp" if RANKS > 1 else "auto", max_epochs=1, **OPTIONS, **QUIET)
    trainer.fit(Classifier(work), per_rank(work))


def with_instep(work, constrained=False, **options):
    """The watchdog, exact weighting, seeded samples, the finite check and `self.log` are all on."""
    trainer = instep.Trainer(max_epochs=1, default_root_dir=tempfile.gettempdir(), **OPTIONS, **QUIET, **options)
    trainer.fit(Classifier(work, instep.Constraint("<=", BOUND) if constrained else None), work.loader(shuffle=True))


def with_drop_in(work):
    """As under Lightning, the loader's batch is one rank's."""
    trainer = instep.lightning.Trainer(max_epochs=1, default_root_dir=tempfile.gettempdir(), **OPTIONS, **QUIET)
    trainer.fit(Classifier(work), work.loader(RANKS, shuffle=True))


def with_instep_on_gloo(work, **options):
    os.environ["INSTEP_SHARED_MEMORY"] = "0"
    with_instep(work, **options)
    del os.environ["INSTEP_SHARED_MEMORY"]


def with_instep_in_graphs(work):
    options = {"mode": "reduce-overhead"} | ({} if KIND == "cuda" else {"backend": lambda graph, _, **__: graph})
    with_instep(work, strategy=(DDP if RANKS > 1 else Strategy)(compile=options))


def with_cooper(work):
    import cooper

    class Problem(cooper.ConstrainedMinimizationProblem):
        def __init__(self):
            super().__init__()
            multiplier = cooper.multipliers.DenseMultiplier(num_constraints=1, device=DEVICE)
            self.size = cooper.Constraint(cooper.ConstraintType.INEQUALITY, multiplier=multiplier)

        def compute_cmp_state(self, x, y):
            logits = work.model(x.to(DEVICE))
            violation = cooper.ConstraintState(logits.square().mean() - BOUND)
            return cooper.CMPState(cross_entropy(logits, y.to(DEVICE)), {self.size: violation})

    problem = Problem()
    dual = torch.optim.SGD(problem.dual_parameters(), lr=1e-2, maximize=True)
    optimizer = cooper.optim.SimultaneousOptimizer(problem, work.optimizer(work.model.to(DEVICE)), dual)
    for x, y in per_rank(work):
        optimizer.roll(compute_cmp_state_kwargs={"x": x, "y": y})


def entrants(workload):
    """Who races on `workload`. The first is the one that the others are compared with."""
    on_gloo = RANKS > 1 and KIND == "cpu"
    if workload.startswith(("constrained", "batchnorm")):
        option = {"sync_batchnorm": True} if workload == "batchnorm" else {"constrained": True}
        race = {"instep, without": with_instep, "instep": partial(with_instep, **option)}
        if on_gloo:
            race["instep, gloo alone, without"] = with_instep_on_gloo
            race["instep, gloo alone"] = partial(with_instep_on_gloo, **option)
        return race | (
            {"Cooper": with_cooper} if RANKS == 1 and "constrained" in option and find_spec("cooper") else {}
        )
    race = {"plain": plain, "tuned": tuned}
    if KIND != "sim":  # the peers know no simulated device
        race |= {"Ignite": with_ignite} if find_spec("ignite") else {}
        race |= {"Fabric": with_fabric}
        race |= {"Accelerate": with_accelerate} if find_spec("accelerate") else {}
        race |= {"Lightning": with_lightning}
    race["instep"] = with_instep
    if workload in ("mlp", "tensors"):
        race["drop-in"] = with_drop_in
    if on_gloo and workload in ("mlp", "tensors"):
        race["instep, gloo alone"] = with_instep_on_gloo
    return race | ({"instep, CUDA graphs": with_instep_in_graphs} if KIND != "cpu" and workload == "mlp" else {})


if RANKS > 1:
    if KIND != "cpu":
        torch.accelerator.set_device_index(DEVICE)
    dist.init_process_group("nccl" if KIND == "cuda" else "gloo")
