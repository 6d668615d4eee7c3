"""The Trainer's arguments and public methods. `runtime/caller.py` has the steps that its calls share."""

import inspect
import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from lightning.pytorch.loggers import CSVLogger

from instep.strategies.base import Strategy
from instep.strategies.devices import DeviceSpec
from instep.strategies.distributed.link import barrier_on
from instep.strategies.errors import ConfigError
from instep.strategies.launch import roll_call
from instep.strategies.launch.fork_server import server
from instep.strategies.launch.job import Layout

from .checkpoints import predictions
from .checkpoints.storage import Storage
from .core import lightning_compat
from .core.settings import Settings, check_names
from .folders import locations
from .folders.atomic import FilePath, absolute
from .plan.planner import Planner
from .plan.report import Plan
from .runtime import arguments_compat, checkpointing, placement, run_folder
from .runtime.arguments_compat import Arguments
from .runtime.caller import Caller, as_list, obeying_signals
from .runtime.profiling import profiler_of
from .verify import Verdict
from .verify.compare import verify

_OWN_ARGUMENTS = ["accelerator", "devices", "strategy", "callbacks", "logger", "default_root_dir"]
_OWN_ARGUMENTS += ["profiler", "plugins", "model_registry"]


class Trainer(Caller):
    """Trains, evaluates and predicts, with the same numbers under every strategy.

    Args:
        accelerator: "auto", "cpu", "gpu", or the name of a device type.
        devices: A count, a list of indices, or "auto".
        strategy: A name such as "ddp", an instance of a class from `instep.strategies`, or Lightning's DDPStrategy or
            FSDPStrategy.
        callbacks: One of Lightning's callbacks, or a list or dict of them.
        logger: One or several of Lightning's loggers, or False. By default a `metrics.csv` in the run folder.
        default_root_dir: The run folder, or a URL for fsspec.
        profiler: "simple", "advanced", "pytorch", or one of Lightning's profilers.
        plugins: Lightning's CheckpointIO, ClusterEnvironment or stock precision plugins.
        model_registry: Not used.
        settings: Lightning's other arguments, such as `max_epochs`, and instep's own. docs/trainer.md lists them.
    """

    def __init__(
        self,
        *,
        accelerator: str = "auto",
        devices: DeviceSpec = "auto",
        strategy: str | Strategy = "auto",
        callbacks: Any = None,
        logger: Any = None,
        default_root_dir: FilePath | None = None,
        profiler: Any = None,
        plugins: Any = None,
        model_registry: str | None = None,
        **settings: Any,
    ) -> None:
        check_names(settings, _OWN_ARGUMENTS)
        of_subclass = set(vars(self))
        given = arguments_compat.translate(Arguments(strategy, accelerator, devices, settings), as_list(plugins))
        super().__init__(**given.settings)
        self.cluster_environment, self._given_accelerator = given.environment, given.accelerator
        self.strategy, self.rank_layout = self._place(given)
        self.strategy.trainer = self
        self.storage = Storage(
            given.checkpoint_io, self.conventions.saves_objects, self.rank_layout.cluster is not None
        )
        self.profiler = profiler_of(profiler)
        if model_registry is not None:
            warnings.warn(
                "`model_registry` is not used. Add the checkpoint callback of litmodels instead.", stacklevel=2
            )
        self.num_nodes = self.rank_layout.cluster.nodes if self.rank_layout.cluster else 1
        if self.rank_layout.cluster is None and (self.strategy.multiprocess or self.max_restarts):
            server.start()
        else:
            server.stop_if_unused()
        if self.max_restarts and (self.rank_layout.cluster is not None or not self.enable_checkpointing):
            raise ConfigError("max_restarts needs checkpoints and instep's own launcher. torchrun has --max-restarts.")
        self.default_root_dir = locations.full(default_root_dir or ".")
        self._add_callbacks(as_list(callbacks))
        if "on_nonfinite" not in settings and any(
            lightning_compat.is_callback(c, "SpikeDetection") for c in self.callbacks
        ):
            self.on_nonfinite = "skip"  # so that it sees a loss that is not finite, and decides
        wants_default = (logger is None or logger is True) and not self.barebones
        self.loggers = (
            [self._default_logger()] if wants_default else [] if isinstance(logger, bool) else as_list(logger)
        )
        for own in self.loggers:
            if isinstance(own, type) or not hasattr(own, "log_metrics"):
                raise ConfigError(
                    f"`logger` holds a {type(own).__name__}. Pass one of Lightning's loggers, True or False."
                )
        if self.fast_dev_run and self.loggers:
            self.loggers = [lightning_compat.stock(self, "loggers.logger.DummyLogger")()]
        self._own_names = set(vars(self)) - of_subclass

    def fit(
        self,
        model: Any,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: Any = None,
        ckpt_path: FilePath | None = None,
        weights_only: bool | None = None,
    ) -> None:
        """Train. A second call with the same model goes on from the first.

        Args:
            model: A LightningModule. Afterwards it holds the trained weights, whichever processes did the work.
            train_dataloaders: A loader, a list or dict of loaders that are read side by side, or a data module.
            val_dataloaders: A loader, or several that are read in turn.
            datamodule: In place of the loaders. With neither, the model's own `*_dataloader` hooks give them.
            ckpt_path: A checkpoint to go on from, or "last" or "best" for one in the run folder.
            weights_only: False lets that checkpoint hold Python objects, and so run code.
        """
        with obeying_signals() as stop:
            loaders = [train_dataloaders, val_dataloaders]
            request = self._request("fit", model, loaders, datamodule, ckpt_path, weights_only)
            if self.max_epochs is None and not self._has_other_limit():
                if not self.silent:  # `verify` ends its fits itself
                    warnings.warn(
                        "None of max_epochs, max_steps and max_time is set, so this fit runs 1000 epochs.", stacklevel=2
                    )
                self.max_epochs = 1000
            request.fresh = request.ckpt_path is None and not self._trained
            with run_folder.for_fit(self, request):
                self._choose_start(request)
                self._choose_seeds(request)
                self._launch_and_restart(request, stop)

    def validate(
        self,
        model: Any = None,
        dataloaders: Any = None,
        ckpt_path: FilePath | None = None,
        verbose: bool = True,
        datamodule: Any = None,
        weights_only: bool | None = None,
    ) -> list[dict[str, float]]:
        """Run `validation_step` over the data. Returns the logged metrics, one dict for each loader.

        Args:
            model: By default the last one, with the weights of its best checkpoint.
            dataloaders: A loader, several, or a data module.
            ckpt_path: A checkpoint whose weights are loaded first, or "last" or "best".
            verbose: Whether to print the metrics.
            datamodule: In place of the loaders.
            weights_only: As in `fit`.
        """
        return self._evaluate("validate", verbose, model, [dataloaders], datamodule, ckpt_path, weights_only)

    def test(
        self,
        model: Any = None,
        dataloaders: Any = None,
        ckpt_path: FilePath | None = None,
        verbose: bool = True,
        datamodule: Any = None,
        weights_only: bool | None = None,
    ) -> list[dict[str, float]]:
        """Run `test_step` over the data. The arguments and the result are those of `validate`."""
        return self._evaluate("test", verbose, model, [dataloaders], datamodule, ckpt_path, weights_only)

    def predict(
        self,
        model: Any = None,
        dataloaders: Any = None,
        datamodule: Any = None,
        return_predictions: bool | None = None,
        ckpt_path: FilePath | None = None,
        weights_only: bool | None = None,
        output_dir: FilePath | None = None,
        overwrite: bool = False,
    ) -> list[Any] | None:
        """Run `predict_step`. Returns each batch's output, in order; for several loaders, a list of those.

        Args:
            model: As in `validate`.
            dataloaders: As in `validate`.
            datamodule: As in `validate`.
            return_predictions: False returns None, and keeps nothing in memory.
            ckpt_path: As in `validate`.
            weights_only: As in `fit`.
            output_dir: Stream the outputs to this folder instead, for `instep.load_predictions`. The same call goes
                on with a folder that is unfinished, and is refused if its outputs would differ from those there.
            overwrite: Replace the predictions that `output_dir` holds.
        """
        if output_dir is not None and return_predictions:
            raise ConfigError("`output_dir` keeps predictions out of memory. Read them with `instep.load_predictions`.")
        with obeying_signals() as stop:
            request = self._request("predict", model, [dataloaders], datamodule, ckpt_path, weights_only)
            request.return_predictions = output_dir is None and return_predictions is not False
            folder = request.output_dir = None if output_dir is None else absolute(output_dir)
            request.overwrite = overwrite
            with predictions.locked(folder) if folder and self.is_global_zero else nullcontext():
                if folder and not overwrite:
                    request.seed, request.setup_seed = predictions.saved_seeds(folder) or (None, None)
                self._choose_seeds(request)
                ranks = [outputs for outcome in self._launch(request, stop) for outputs in outcome.value]
        if not request.return_predictions:
            return None
        merged = [
            {index: output for part in parts for index, output in part.items()} for parts in zip(*ranks, strict=True)
        ]
        loaders = [[outputs[index] for index in sorted(outputs)] for outputs in merged]
        return loaders[0] if len(loaders) == 1 else loaders

    def verify(
        self,
        model: Any,
        train_dataloaders: Any = None,
        datamodule: Any = None,
        steps: int = 5,
        val_dataloaders: Any = None,
    ) -> Verdict:
        """Train on one device and under this strategy, and compare gradients, weights, metrics and what is left behind.

        Args:
            model: It is put back as it was, and so are the callbacks and the data.
            train_dataloaders: As in `fit`.
            datamodule: As in `fit`.
            steps: How many updates to compare, and how many batches of the validation that follows.
            val_dataloaders: As in `fit`.
        """
        data = {"train_dataloaders": train_dataloaders, "val_dataloaders": val_dataloaders, "datamodule": datamodule}
        return verify(self, Trainer, model, data, steps)

    def plan(
        self,
        model: Any,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: Any = None,
        *,
        accelerator: str | None = None,
        devices: DeviceSpec | None = None,
        num_nodes: int | None = None,
        device_memory: int | str | None = None,
        strategy: str | Strategy | None = None,
        only: bool = False,
    ) -> Plan:
        """Work out the memory and the traffic under each strategy, on fake tensors. The cluster need not exist.

        Args:
            model: It is left as it was. One that has no `training_step` is planned for `predict`.
            train_dataloaders: As in `fit`. A few batches are loaded.
            val_dataloaders: As in `fit`.
            datamodule: As in `fit`.
            accelerator: "gpu" or "cpu". By default this Trainer's, where "auto" means GPUs.
            devices: The devices on each machine. By default this Trainer's.
            num_nodes: The number of machines. By default this Trainer's.
            device_memory: One device's memory, in bytes or as "80GB". By default that of this Trainer's GPU, if any.
            strategy: The strategy to try first. By default this Trainer's.
            only: Try no other strategy.
        """
        return Planner(
            trainer=self,
            model=model,
            loaders=[train_dataloaders, val_dataloaders],
            datamodule=datamodule,
            accelerator=accelerator or self._given_accelerator,
            devices=devices,
            num_nodes=num_nodes,
            device_memory=device_memory,
            strategy=strategy,
            only=only,
            say=self.print,
        ).run()

    def save_checkpoint(
        self, filepath: FilePath, weights_only: bool | None = False, storage_options: Any = None
    ) -> None:
        """Write a checkpoint. During a run it is a collective: call it on every rank.

        Args:
            filepath: A path, or a URL for fsspec.
            weights_only: Leave out what only a resume needs, such as the optimisers.
            storage_options: For a CheckpointIO plugin.
        """
        if self.active_run is not None:
            return self.active_run.save_checkpoint(filepath, bool(weights_only), storage_options)
        checkpointing.write(self, self._dump_checkpoint(bool(weights_only)), filepath, storage_options)
        self.storage.finish()
        if self.rank_layout.cluster is not None:  # between runs there is no World, but the process group lives on
            barrier_on(self.rank_layout.ranks[self.rank_layout.cluster.local_rank][0])
        return None

    def unwatched(self) -> AbstractContextManager[None]:
        """A context in which no time limit runs, for long scoring or downloads."""
        between_calls = roll_call.current() if self.active_run is None else None
        return (between_calls or self.strategy.world.heartbeat).unwatched()

    # `instep.lightning.Trainer` overrides these with Lightning's defaults.

    def _place(self, given: Arguments) -> tuple[Strategy, Layout]:
        return placement.choose(given.strategy, given.accelerator, given.devices, self.num_nodes, given.environment)

    def _default_logger(self) -> Any:
        return CSVLogger(self.default_root_dir, name="", version="")


def _full_signature() -> inspect.Signature:
    own = list(inspect.signature(Trainer.__init__).parameters.values())
    return inspect.Signature([*own[:-1], *inspect.signature(Settings).parameters.values()])


Trainer.__init__.__signature__ = _full_signature()  # type: ignore[attr-defined]
