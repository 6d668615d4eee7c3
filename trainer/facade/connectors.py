"""The Trainer's private connectors, as far as Lightning's own modules, callbacks and well-known libraries use them."""

from collections.abc import Mapping
from typing import Any

from instep.core import lightning_compat
from instep.folders.atomic import FilePath
from instep.strategies.errors import ConfigError

from .loops import View


class LoggerConnector(View):
    """`trainer._logger_connector`, through which the monitors of learning rate, devices and throughput log."""

    __slots__ = ()
    callback_metrics = property(lambda self: self.trainer.callback_metrics)
    logged_metrics = property(lambda self: self.trainer.logged_metrics)
    progress_bar_metrics = property(lambda self: self.trainer.progress_bar_metrics)

    @property
    def should_update_logs(self) -> bool:
        """Whether the running batch is one at which values are logged."""
        trainer, every = self.trainer, self.trainer.log_every_n_steps
        count = trainer.run_progress.log_step + 1 if trainer.training else trainer.run_status.evaluation_batch
        return bool(every) and (count % every == 0 or trainer.should_stop)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Give the loggers this rank's `metrics`, under `step` or else the current one."""
        trainer, values = self.trainer, {name: float(value) for name, value in metrics.items()}
        place = (trainer.run_progress.log_step, trainer.current_epoch) if step is None else (step, None)
        if trainer.active_run is None:
            raise ConfigError("Between runs, log with `trainer.logger.log_metrics`.")
        trainer.active_run.logs.writer.write_values(values, *place)


class DataConnector(View):
    """`trainer._data_connector`. `to_onnx`, model summaries and `log_graph` ask it who moves a batch."""

    __slots__ = ()

    @property
    def _datahook_selector(self) -> Any:
        model = self.trainer.lightning_module
        selector = lightning_compat.stock(model, "trainer.connectors.data_connector._DataHookSelector")
        return selector(model, self.trainer.datamodule)

    def attach_data(self, model: Any, *loaders: Any, datamodule: Any = None, **named: Any) -> None:
        """Give the Trainer `model`, and `loaders` or a `datamodule`, so that it can count batches before any run."""
        self.attach_dataloaders(model, *loaders, **named)
        self.attach_datamodule(model, datamodule)

    def attach_dataloaders(self, model: Any, *loaders: Any, **named: Any) -> None:
        """`attach_data` for `model` and `loaders`, which may be `named` as in `train_dataloaders`."""
        self.trainer.strategy.connect(model)
        given = dict(zip(("train", "val", "test", "predict"), loaders, strict=False))
        given |= {name.removesuffix("_dataloaders"): own for name, own in named.items()}
        self.trainer.attached_loaders = {stage: own for stage, own in given.items() if own is not None}

    def attach_datamodule(self, model: Any, datamodule: Any = None) -> None:
        """`attach_data` for `model` and a `datamodule`."""
        self.trainer.strategy.connect(model)
        self.trainer.datamodule = datamodule
        if datamodule is not None:
            datamodule.trainer = self.trainer


class AcceleratorConnector(View):
    """`trainer._accelerator_connector`. Optuna's pruning asks it whether there are ranks."""

    __slots__ = ()
    strategy = property(lambda self: self.trainer.strategy)
    is_distributed = property(lambda self: self.trainer.strategy.multiprocess)
    use_distributed_sampler = property(lambda self: self.trainer.use_distributed_sampler)
    _parallel_devices = property(lambda self: self.trainer.strategy.parallel_devices)


class CheckpointConnector(View):
    """`trainer._checkpoint_connector`, with which the Tuner takes back a trial."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        """Forward the methods that only find a checkpoint's path to Lightning's own connector."""
        if name not in ("_parse_ckpt_path", "_hpc_resume_path", "hpc_save_path"):
            raise AttributeError(f"instep's `trainer._checkpoint_connector` has no `{name}`.")
        theirs = lightning_compat.stock(self.trainer, "trainer.connectors.checkpoint_connector._CheckpointConnector")
        return getattr(theirs(self.trainer), name)

    def dump_checkpoint(self, weights_only: bool | None = None) -> dict[str, Any]:
        """A collective during a run: what `save_checkpoint` would write with `weights_only`, as a dict."""
        return dict(self.trainer._dump_checkpoint(bool(weights_only)))

    def restore(self, checkpoint_path: FilePath, weights_only: bool | None = None) -> None:
        """A collective: put the running call back to `checkpoint_path`, read as `weights_only` says."""
        if self.trainer.active_run is None:
            raise ConfigError("Between runs, pass the checkpoint as `ckpt_path`, or use `load_from_checkpoint`.")
        self.trainer.active_run.restore(checkpoint_path, weights_only)
