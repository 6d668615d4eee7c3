"""Tries each candidate on the user's own objects, and chooses the simplest that fits."""

import copy
import gc
import io
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.trainer.states import TrainerFn, TrainerState, TrainerStatus
from torch import nn

from instep.core import lightning_compat
from instep.core.progress import Progress, Status
from instep.core.rng import generators_kept
from instep.runtime.caller import Caller
from instep.runtime.profiling import profiler_of
from instep.strategies import compile_compat, registry
from instep.strategies.base import Strategy
from instep.strategies.devices import DeviceSpec, parse_devices
from instep.strategies.errors import ConfigError, listed, suggest
from instep.strategies.fsdp import FSDP
from instep.strategies.launch.cluster import Cluster
from instep.strategies.launch.job import Layout, RankContext
from instep.strategies.launch.signals import StopRequest
from instep.verify.compare import takes_part

from . import candidates, doubts, fake_compat, sizes, stand_ins
from .candidates import Candidate, Structure
from .fake_devices import FakeDevices
from .meter import in_a_line
from .mirror import MirrorWorld
from .report import Estimate, Plan
from .trial import Trial


@dataclass(kw_only=True, eq=False)
class Planner:
    """One call of `Trainer.plan`, whose arguments these are. `loaders` has those for training and for validation."""

    trainer: Caller
    model: Any
    loaders: Sequence[Any]
    datamodule: Any
    accelerator: str
    devices: DeviceSpec | None
    num_nodes: int | None
    device_memory: int | str | None
    strategy: str | Strategy | None
    only: bool
    say: Callable[[str], object]
    typed: list[str] | None = None
    """The arguments of `instep plan`. None if it was called from Python."""

    def __post_init__(self) -> None:
        if dist.is_initialized():
            raise ConfigError(
                "`plan` makes a process group of its own. Call it in one process, without torchrun or srun."
            )
        trainer, nodes = self.trainer, self.trainer.num_nodes if self.num_nodes is None else self.num_nodes
        if type(nodes) is not int or nodes < 1:
            raise ConfigError(f"num_nodes={nodes!r} is not valid. It must be a whole number of at least 1.")
        count = None if self.devices is None else parse_devices(self.devices)
        self._counts_own_devices = self.devices is not None and not count
        count = len(count) if isinstance(count, list) else count or trainer.num_devices
        self._module = compile_compat.uncompiled(self.model)
        trains = not lightning_compat.is_module(self._module) or lightning_compat.override(
            self._module, "training_step"
        )
        self._plan = Plan("fit" if trains else "predict", count, nodes, self._device_memory(), typed=self.typed)
        self._plan.on_gpus = self._on_gpus()
        given = trainer.strategy if self.strategy is None else self.strategy
        if given == "auto" or (
            self.strategy is None and type(given) is Strategy and count * nodes > trainer.num_devices
        ):
            given = "ddp" if count * nodes > 1 else "single"
        self._strategy = given if isinstance(given, Strategy) else registry.by_name(given)
        self._own = candidates.described(self._strategy)
        self._structure: Structure | None = None
        self._tried: list[Candidate] = []
        self._notes: dict[str, None] = {}
        self._of_data: dict[str, None] = {}
        self._kept_files: dict[str, None] = {}
        self._refusal: str | None = None
        """Why the user's own strategy cannot run."""
        self._said = 0

    def _on_gpus(self) -> bool:
        """Whether to plan for GPUs, which is assumed unless the accelerator is "cpu"."""
        name, known = (
            str(self.accelerator).lower(),
            ["auto", "gpu", "cuda", "cpu", self.trainer.rank_layout.ranks[0][0].type],
        )
        if name not in known:
            raise ConfigError(f"Unknown accelerator {self.accelerator!r}.{suggest(name, known)}")
        return name != "cpu"

    def _device_memory(self) -> int | None:
        if self.device_memory is not None:
            return sizes.parse(self.device_memory)
        device = self.trainer.rank_layout.ranks[0][0]
        return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None

    def run(self) -> Plan:
        """Try the candidates. Each is shown as soon as it is done."""
        plan = self._plan
        self._try(self._own, self._strategy)
        structure = self._structure or Structure.of(self._module, self._own)
        for candidate in () if self.only else candidates.usual(self._own, structure, plan.devices, plan.num_nodes):
            self._try(candidate)
        last_resorts = candidates.last_resorts(list(self._tried), structure, plan.devices, plan.on_gpus)
        for candidate in () if self.only else last_resorts:
            if plan.budget is None or self._simplest("exact") or all(own.peak is None for own in plan.estimates):
                break
            self._try(candidate)
        if self._refusal is not None and all(own.memory is None for own in plan.estimates):
            raise ConfigError(self._refusal)
        plan.doubts = list(dict.fromkeys(plan.doubts))
        plan.best = best = self._simplest("exact") or self._simplest("inexact")
        if best is not None and not best.fits and best.share and best.largest_micro_batch:
            passes = -(-best.share // best.largest_micro_batch)
            plan.micro_batch_size = -(-best.share // passes)  # as many passes as the largest would take, and even ones
        plan.notes = [*self._notes, *self._general_notes(), *plan.doubts]
        self.say(plan.ending())
        return plan

    def _simplest(self, micro_batches: str) -> Estimate | None:
        """The first estimate that uses all the devices and fits, as it is or in `micro_batches` of that kind."""
        several = self._plan.devices * self._plan.num_nodes > 1
        for own in self._plan.estimates:
            may_cut = own.largest_micro_batch and own.micro_batches == micro_batches
            if (own.fits or may_cut) and (own.is_configured or not (several and own.strategy == "single")):
                return own
        return None

    def _try(self, candidate: Candidate, configured: Strategy | None = None) -> None:
        if candidate in self._tried:
            return
        self._tried.append(candidate)
        estimate = Estimate(candidate.name, candidate.options, is_configured=configured is not None)
        strategy = candidate.build() if configured is None else copy.copy(configured)
        strategy.compile = None
        if isinstance(strategy, FSDP) and not self._plan.on_gpus:
            strategy.cpu_offload = False  # the host is the device, so its memory counts
        try:
            self._run_trial(strategy, estimate)
        except ConfigError as error:
            if (configured is not None and self.only) or str(error) == self._refusal:
                raise  # no strategy helps, so the user must mend it first
            self._refusal = str(error) if configured is not None else self._refusal
            estimate = Estimate(candidate.name, candidate.options, estimate.is_configured, problem=str(error))
        except Exception as error:
            if configured is not None:
                raise
            estimate = Estimate(candidate.name, candidate.options, problem=in_a_line(error))
        gc.collect()
        if estimate.memory is not None and estimate.problem is not None:
            failure = "The step fails on fake tensors, so its activations are unknown. It may fail in a real run too."
            self._notes[f"{failure} {estimate.problem}"] = None
        self._plan.estimates.append(estimate)
        if any(own.memory is not None for own in self._plan.estimates):  # until then, it may all end in an error
            rows = [self._plan.heading(), *(own.row() for own in self._plan.estimates)]
            self.say("\n".join(rows[self._said :]))
            self._said = len(rows)

    def _run_trial(self, strategy: Strategy, estimate: Estimate) -> None:
        plan, devices = self._plan, FakeDevices(for_gpus=self._plan.on_gpus)
        ranks = strategy.assign([torch.device("cpu", index) for index in range(plan.devices)])
        size = len(ranks) * plan.num_nodes if strategy.multiprocess else 1
        strategy.check_ranks(size)
        cluster = Cluster(0, size, 0, len(ranks), 0, plan.num_nodes) if strategy.multiprocess else None
        trainer = self._described(strategy, Layout(ranks, cluster))
        roots = {"model": self._module, "callbacks": list(trainer.callbacks)}
        data = {"loaders": list(self.loaders), "datamodule": self.datamodule}
        with (
            _quietly() as trainer.default_root_dir,
            fake_compat.fake_process_group(size),
            devices.running(),
            stand_ins.standing_in(roots, data, devices),
        ):
            loaders = self.loaders[: 2 if plan.command == "fit" else 1]
            request = trainer._request(plan.command, self._module, loaders, self.datamodule, None, None)
            trainer.callbacks = [own for own in trainer.callbacks if takes_part(own)]
            trainer._choose_seeds(request)
            trainer.state = TrainerState(TrainerStatus.RUNNING, TrainerFn(plan.command))
            trainer.run_status.enter("train" if plan.command == "fit" else plan.command)
            place = strategy.place

            def place_fakes(model: nn.Module) -> str | None:  # lazy layers have got real weights by now
                stand_ins.replace_weights({"model": model}, devices)
                self._structure = self._structure or Structure.of(model, self._own)
                return place(model)

            strategy.place = place_fakes  # type: ignore[method-assign]
            trial = Trial(trainer, request, devices, estimate, plan.budget)
            trial.saves_frozen = not getattr(self.trainer.run_checkpoint, "trainable_only", False)
            world = MirrorWorld(ranks[0][0], "nccl" if plan.on_gpus else "gloo")
            trial(RankContext(world, ranks[0], trainer.default_root_dir, lambda _: None, StopRequest(), False))
            plan.doubts += doubts.in_code(self._module, self.trainer.callbacks) if plan.command == "fit" else ()
        self._notes |= dict.fromkeys(trial.notes)
        self._kept_files |= trial.kept_files
        plan.doubts += trial.doubts
        self._of_data |= devices.reads.of_data
        plan.guessed_at += [line for line in devices.reads.guessed if line not in plan.guessed_at]
        if devices.has_plain_attention and plan.on_gpus:
            self._notes[
                "Attention was counted with its whole matrix of scores, since the CPU has no fused kernel for its "
                "arguments. A GPU may have one, and need less."
            ] = None

    def _described(self, strategy: Strategy, layout: Layout) -> Caller:
        """A copy of the Trainer with no run state, set up for the cluster that the user has described."""
        trainer = copy.copy(self.trainer)
        trainer.strategy, trainer.rank_layout = strategy, layout
        trainer.num_nodes = self._plan.num_nodes if layout.cluster else 1
        trainer.lightning_module = trainer.datamodule = trainer.run_id = trainer._assigned_ckpt_path = None
        trainer.run_status, trainer.run_progress, trainer.run_results = Status(), Progress(), trainer._new_results()
        trainer.final_counts, trainer.data_stages, trainer.loggers = {}, [], [DummyLogger()]
        trainer.callbacks = [own for own in trainer.callbacks if takes_part(own)]
        trainer.storage, trainer.profiler = copy.copy(trainer.storage), profiler_of(None)
        trainer.enable_checkpointing = trainer.enable_progress_bar = trainer.exact_noise = False
        trainer.max_epochs = 1 if trainer.max_epochs is None and trainer.max_steps < 0 else trainer.max_epochs
        trainer.micro_batch_size = None if trainer.micro_batch_size == "auto" else trainer.micro_batch_size
        trainer.silent = True
        vars(trainer)["save_checkpoint"] = lambda filepath, *_, **__: self._kept_files.setdefault(str(filepath))
        return trainer

    def _general_notes(self) -> Iterator[str]:
        plan, guessed = self._plan, self._plan.guessed_at
        if self._counts_own_devices and plan.on_gpus and self.trainer.rank_layout.ranks[0][0].type == "cpu":
            yield f"devices={self.devices!r} means those of this machine. Give the number on one of the cluster's."
        if self._kept_files:
            yield f"Your code writes or removes {listed(list(self._kept_files), most=3)}. The plan did not let it."
        if any(isinstance(own, Iterator) for own in self.loaders):
            yield "A loader is an iterator, from which the plan has taken batches. Make a new one for the real run."
        if plan.micro_batch_size and plan.command == "fit":
            yield (
                "Micro-batches change a loss that compares the samples of a batch, as in-batch negatives do, unless it "
                "gets them from `self.all_gather`. `instep verify` checks that."
            )
        if of_data := [line for line in self._of_data if line not in guessed]:
            yield (
                f"The step depends on its data's values, at {listed(of_data, quoted=False, most=3)}. The figures are "
                "for one real batch, and another may need more."
            )
        if guessed:
            yield (
                f"The step reads values that depend on the weights, at {listed(guessed, quoted=False, most=3)}. They "
                "were guessed, and a mask taken to select everything. So the activations, and with them the peak, hold "
                "only if those values do not change what the step computes."
            )
        if self._strategy.compile is not None or self.model is not self._module:
            yield "The step was planned uncompiled. The compiler usually keeps fewer activations, and CUDA graphs more."
        if self.trainer.exact_noise:
            yield "exact_noise was off. With attention dropout, it needs the whole matrix of scores."


@contextmanager
def _quietly() -> Iterator[str]:
    """Yield a temporary run folder, and silence prints and warnings, which would be about a fake run."""
    with (
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(action="ignore"),
        redirect_stdout(io.StringIO()),
        generators_kept([torch.device("cpu")]),
    ):
        yield folder
