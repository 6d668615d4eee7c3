"""Lightning's strategy, accelerator and plugin objects, as instep's own arguments. It reads their private names."""

import warnings
from dataclasses import dataclass, field
from typing import Any

from lightning.fabric.plugins import CheckpointIO, ClusterEnvironment
from lightning.fabric.plugins.collectives.torch_collective import default_pg_timeout

from instep import strategies
from instep.core import lightning_compat
from instep.core.lightning_compat import classes
from instep.strategies.errors import ConfigError, listed

_NEEDLESS = {
    "find_unused_parameters",
    "gradient_as_bucket_view",
    "static_graph",
    "broadcast_buffers",
    "use_orig_params",
}
"""Options of Lightning's strategies that are dropped without a warning, since instep needs none of them."""
_UNUSED = ("mixed_precision", "_ddp_comm_hook", "_model_averaging_period")
_STOCK_PRECISIONS = ("Precision", "DoublePrecision", "HalfPrecision", "MixedPrecision", "FSDPPrecision")


@dataclass
class Arguments:
    """The Trainer's arguments of these names, and what its plugins and Lightning's strategy add to its `settings`."""

    strategy: Any
    accelerator: Any
    devices: Any
    settings: dict[str, Any] = field(default_factory=dict)
    checkpoint_io: Any = None
    environment: Any = None


def translate(given: Arguments, plugins: list[Any]) -> Arguments:
    """Put the `plugins`, and Lightning's objects among the `given` arguments, into instep's terms."""
    is_ours = isinstance(given.strategy, strategies.Strategy)  # the drop-in has those pass for Lightning's too
    if not is_ours and isinstance(given.strategy, classes("strategies", "Strategy")):
        held = [getattr(given.strategy, name, None) for name in ("_checkpoint_io", "_precision_plugin")]
        plugins = [*plugins, *filter(None, [*held, getattr(given.strategy, "cluster_environment", None)])]
        _take_strategy(given, given.strategy)
    elif given.strategy == "fsdp_cpu_offload":
        given.strategy = strategies.FSDP(cpu_offload=True)
    for kind in ("CPU", "CUDA", "MPS"):
        if isinstance(given.accelerator, classes("accelerators", f"{kind}Accelerator")):
            given.accelerator = kind.lower()
    for plugin in plugins:
        _take_plugin(given, plugin)
    return given


def _take_plugin(given: Arguments, plugin: Any) -> None:
    name, homes = type(plugin).__name__, [f"{kind.__module__}.{kind.__name__}" for kind in type(plugin).__mro__]

    def is_a(kind: type) -> bool:
        """Whether `plugin` is a `kind`, or its twin in `lightning_fabric`, which `pytorch_lightning` uses."""
        return isinstance(plugin, kind) or f"{kind.__module__}.{kind.__name__}".replace(".", "_", 1) in homes

    if is_a(CheckpointIO) and given.checkpoint_io is None:
        given.checkpoint_io = plugin
    elif is_a(ClusterEnvironment) and given.environment is None:
        given.environment = plugin
    elif is_a(CheckpointIO) or is_a(ClusterEnvironment):
        raise ConfigError(f"`plugins` and the strategy hold a {name} beside another of its kind. Keep one.")
    elif isinstance(plugin, classes("plugins", "TorchSyncBatchNorm")):
        given.settings["sync_batchnorm"] = True
    elif any(type(plugin) in classes("plugins", kind) for kind in _STOCK_PRECISIONS):
        given.settings["precision"] = plugin.precision
    elif isinstance(plugin, classes("plugins", "Precision")):
        raise ConfigError(
            f"The precision plugin {name} would run backward and the optimisers in its own way, and instep's loop does "
            "that itself. Use the argument `precision`."
        )
    else:
        raise ConfigError(f"`plugins` holds a {name}. Pass a CheckpointIO, a ClusterEnvironment or a precision plugin.")


def _take_strategy(given: Arguments, theirs: Any) -> None:
    name, backend = type(theirs).__name__, getattr(theirs, "_process_group_backend", None)
    options = dict(getattr(theirs, "_ddp_kwargs", None) or getattr(theirs, "kwargs", {}))
    devices = getattr(theirs, "parallel_devices", None)

    def is_a(kind: str) -> bool:
        return isinstance(theirs, classes("strategies", kind))

    if is_a("SingleDeviceStrategy") and not is_a("SingleDeviceXLAStrategy"):
        given.strategy, devices = "single", [theirs.root_device]
    elif is_a("DDPStrategy") and not (is_a("DeepSpeedStrategy") or is_a("XLAStrategy")):
        given.strategy = strategies.DDP(backend=backend, bucket_cap_mb=options.pop("bucket_cap_mb", None))
    elif is_a("FSDPStrategy"):
        given.strategy = _sharded(theirs, options, backend)
    else:
        raise ConfigError(
            f"strategy={name} has an engine of its own, which instep's loop cannot drive. Use DDPStrategy, "
            "FSDPStrategy or a class from `instep.strategies`."
        )
    if devices:
        indices = [own.index for own in devices]
        given.accelerator, given.devices = devices[0].type, len(devices) if None in indices else indices
    elif theirs.accelerator is not None:
        given.accelerator = theirs.accelerator
    if (timeout := getattr(theirs, "_timeout", None)) not in (None, default_pg_timeout):
        given.settings = dict.fromkeys(("hang_timeout", "phase_timeout"), timeout.total_seconds()) | given.settings
    set_ones = [own for own in _UNUSED if getattr(theirs, own, None)]
    own_kinds = [kind for kind in type(theirs).__mro__ if not lightning_compat.is_lightnings(kind)]
    methods = [own for kind in own_kinds for own, value in vars(kind).items() if callable(value) and own[:2] != "__"]
    _warn_of_unused(name, [*(options.keys() - _NEEDLESS), *(own.strip("_") for own in set_ones), *methods])


def _sharded(theirs: Any, options: dict[str, Any], backend: str | None) -> Any:
    """instep's strategy for the FSDPStrategy `theirs`. Afterwards `options` holds what could not be translated."""
    asked = theirs._activation_checkpointing_kwargs
    recomputed = _classes_in(asked.get("auto_wrap_policy") or asked.get("check_fn"))
    options |= {"activation_checkpointing_policy": None} if asked and not recomputed else {}
    common = {"backend": backend, "activation_checkpointing": recomputed or None}
    if getattr(theirs.sharding_strategy, "name", "") == "NO_SHARD":
        return strategies.DDP(**common)  # type: ignore[arg-type]
    if blocks := _classes_in(options.get("auto_wrap_policy")):
        del options["auto_wrap_policy"]
    mesh = options.pop("device_mesh") if isinstance(options.get("device_mesh"), tuple) else (1,)
    offloads = bool(getattr(theirs.cpu_offload, "offload_params", False))
    return strategies.FSDP(blocks or "auto", replicas=mesh[0], cpu_offload=offloads, **common)  # type: ignore[arg-type]


def _classes_in(policy: Any) -> list[str]:
    kinds = getattr(policy, "_module_classes", None) or getattr(policy, "keywords", {}).get("transformer_layer_cls")
    return sorted(kind.__name__ for kind in kinds or ())


def _warn_of_unused(strategy: str, names: list[str]) -> None:
    if names:
        warnings.warn(
            f"instep runs its own strategy in place of {strategy}, which does not use {listed(sorted(names))}.",
            stacklevel=1,
        )
