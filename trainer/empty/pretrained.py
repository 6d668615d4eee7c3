"""Loads safetensors into a module that was built empty. Nothing is read here: the copies are only recorded."""

import json
import os
import re
import warnings
from collections.abc import Container, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from instep.checkpoints.stored import StoredTensor
from instep.strategies.distributed.world import World
from instep.strategies.errors import ConfigError, listed
from instep.strategies.regions import Region, sizes_of

from . import recording, transformers_compat

_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:_orig_mod|base_layer|original_module)\.|^base_model\.model\.")
"""What `torch.compile` and PEFT put into the names of weights."""
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_USUAL = "model.safetensors"


def load(module: nn.Module, path: str, source: Any, taken: Container[Tensor], world: World) -> None:
    """A collective of `world`: load `source` into `module`, the submodule at `path`. It may lack `taken` tensors."""
    what = f"`initial_weights` loads {f'`{path}`' if path else 'the model'} from {source}"
    stored = _tensors(_files(os.fspath(source), what, world), what)
    own = {name: t for name, t in module.state_dict(keep_vars=True).items() if isinstance(t, Tensor)}
    keys = _match(own, transformers_compat.renamed(module, stored), getattr(module, "base_model_prefix", ""))
    if not keys:
        raise ConfigError(
            f"{what}, which holds none of its weights: it has {listed(list(stored), most=3)}, and the module has "
            f"{listed(list(own), most=3)}. Name the submodule that was saved."
        )
    shapes = {name: (tuple(stored[key].shape), tuple(own[name].shape)) for name, key in keys.items()}
    if wrong := [f"`{name}` is {a} there and {b} here" for name, (a, b) in shapes.items() if a != b]:
        raise ConfigError(f"{what}, but {listed(wrong, quoted=False)}. Build the module with the saved sizes.")
    covered = {own[name] for name in keys}
    missing = [name for name, t in own.items() if t.is_meta and t not in covered and t not in taken]
    if missing := transformers_compat.unexpected(missing, module, "missing"):
        warnings.warn(f"{what}, which lacks {listed(missing)}. The module initialises those.", stacklevel=1)
    if spare := transformers_compat.unexpected(sorted(stored.keys() - keys.values()), module, "unexpected"):
        warnings.warn(f"{what}, which also holds {listed(spare)}. The module has no place for those.", stacklevel=1)
    with torch.no_grad():
        for name, key in keys.items():
            if own[name].is_meta:
                recording.as_if_built_with(own[name], stored[key])
            elif own[name] not in taken and not isinstance(own[name], nn.Parameter):
                own[name].copy_(stored[key])


def _match(names: Iterable[str], stored: Mapping[str, str], prefix: str) -> dict[str, str]:
    """Map `names` to the file's keys. `stored` maps each key to its current name, and `prefix` is optional in both."""

    def plain(name: str) -> str:
        return _WRAPPERS.sub("", name)

    keys, found = {plain(name): key for key, renamed in stored.items() for name in (key, renamed)}, {}
    for name in names:
        forms = (plain(name), plain(name).removeprefix(f"{prefix}."), f"{prefix}.{plain(name)}")
        if (key := name if name in stored else next((keys[own] for own in forms if own in keys), None)) is not None:
            found[name] = key
    return found


def _files(source: str, what: str, world: World) -> list[Path]:
    """A collective: the safetensors files of `source`. For a Hub name, one rank of each machine downloads them."""
    path = Path(source).expanduser()
    if not path.exists():
        if (
            not _HUB_NAME.fullmatch(source)
            or path.suffix == ".safetensors"
            or (path.parent.name and path.parent.is_dir())
        ):
            raise ConfigError(f"{what}, and there is no such file or folder. The working folder is {os.getcwd()}.")
        with world.heartbeat.unwatched():
            folders = world.gather((world.node_rank, not world.local_rank and _download(source, what)), "a download")
        path = Path(next(folder for node, folder in folders if folder and node == world.node_rank))
    if path.is_file():
        return _listed_in(path) if path.name.endswith(".index.json") else [path]
    indices, files = sorted(path.glob("*.safetensors.index.json")), sorted(path.glob("*.safetensors"))
    if (path / _USUAL).exists():
        return [path / _USUAL]
    if (path / f"{_USUAL}.index.json") in indices or len(indices) == 1:
        return _listed_in(indices[0] if len(indices) == 1 else path / f"{_USUAL}.index.json")
    if not files:
        raise ConfigError(f"{what}, which holds no .safetensors file. Other formats could run code: convert them.")
    return files


def _listed_in(index: Path) -> list[Path]:
    return [index.parent / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]


def _download(name: str, what: str) -> str:
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise ConfigError(f"{what}, which is no file or folder. For the Hub, install the extra `instep[lm]`.") from None
    try:
        return str(snapshot_download(name, allow_patterns=["model*.safetensors", f"{_USUAL}.index.json"]))
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(f"{what}, which is no file or folder, and the Hub did not give it: {reason}") from error


def _tensors(files: list[Path], what: str) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path in files:
        try:
            file: Any = safe_open(path, "pt")
        except (OSError, SafetensorError) as error:
            raise ConfigError(f"{what}, but {path} cannot be read as safetensors ({error}). Get it again.") from None
        for key in file.keys():  # noqa: SIM118
            if key in tensors:
                raise ConfigError(f"{what}, in which several files hold `{key}`. Name one file, or an index.")
            shape = file.get_slice(key).get_shape()
            dtype = (file.get_slice(key)[:0] if shape and all(shape) else file.get_tensor(key)).dtype
            tensors[key] = StoredTensor.of(shape, dtype, partial(_read, path.absolute(), key, dtype))
    return tensors


def _read(path: Path, key: str, dtype: torch.dtype, region: Region) -> Tensor:
    if 0 in sizes_of(region):
        return torch.empty(sizes_of(region), dtype=dtype, device="cpu")
    file: Any = safe_open(path, "pt")
    values: Tensor = file.get_slice(key)[region] if region else file.get_tensor(key)
    return values.clone()
