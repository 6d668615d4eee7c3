"""`instep export` of a checkpoint: to safetensors, or to one `.ckpt`. It holds one tensor in memory at a time."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from instep.checkpoints import base_model, files, schema, seals
from instep.checkpoints.stored import loaded
from instep.folders import atomic
from instep.strategies import gathering, mapped, system, tree
from instep.strategies.errors import ConfigError, did_you_mean
from instep.strategies.launch.transport import bytes_at

_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.bool: "BOOL",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
}
_WEIGHTS = "model.safetensors"


def export(source: str, out: Path, submodule: str | None, shard_bytes: int) -> list[str]:
    """Write the checkpoint `source`, or its `submodule`, to `out`, in files of `shard_bytes`. Returns a report."""
    if os.path.realpath(source) in map(os.path.realpath, (out, *out.parents)):
        raise ConfigError(f"{out} is the checkpoint itself, or lies in it. Choose another place.")
    if out.suffix == ".ckpt":
        if submodule is not None:
            raise ConfigError(
                "A .ckpt holds the whole run. For --submodule, export to a folder or a .safetensors file."
            )
        _write_checkpoint(files.read_as_saved(source), out)
        return [f"{out}: one file, from which a run can go on"]
    checkpoint = files.read(source, needs_hyperparameters=False)
    weights, left_out = _of(checkpoint["state_dict"], submodule), len(base_model.left_out(checkpoint))
    if not weights:
        known = dict.fromkeys(name.rsplit(".", depth)[0] for name in checkpoint["state_dict"] for depth in (99, 2, 1))
        raise ConfigError(f"{source} holds no weights of `{submodule}`.{did_you_mean(submodule, known)}")
    tensors, ties = _untied(weights)
    configs = {} if left_out else checkpoint.get(schema.KEY, {}).get(schema.CONFIGS, {})  # it is no whole model
    if out.suffix == ".safetensors":
        _write_safetensors(tensors, ties, out)
    else:
        _write_folder(tensors, ties, out, shard_bytes, configs.get(submodule or ""))
    lines = [f"{out}: {len(tensors)} tensors, {sum(own.numel() for own in tensors.values()):,} values"]
    lines += [f"  {len(ties)} tied weight(s) are there under their first name"] * bool(ties)
    lines += [f"  the checkpoint leaves out the {left_out} frozen weights of its base model"] * bool(left_out)
    hints = [f"  for `from_pretrained`, export with --submodule {name}" for name in configs if submodule is None]
    return lines + hints


def _of(weights: Mapping[str, Any], submodule: str | None) -> dict[str, Tensor]:
    prefix = f"{submodule}." if submodule else ""
    found = {name.removeprefix(prefix): own for name, own in weights.items() if name.startswith(prefix)}
    for name, own in found.items():
        if not isinstance(own, Tensor) or own.dtype not in _DTYPES or own.layout != torch.strided:
            kind = own.dtype if isinstance(own, Tensor) else type(own).__name__
            raise ConfigError(f"safetensors cannot hold `{prefix}{name}` ({kind}). Use --submodule, or a .ckpt.")
    return found


def _untied(weights: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The distinct tensors, each under its first name, and a map from each tied name to that first name."""
    first: dict[object, str] = {}
    names = {name: first.setdefault(gathering.identity(own), name) for name, own in weights.items()}
    return {name: weights[name] for name in first.values()}, {name: own for name, own in names.items() if name != own}


def _values(tensor: Tensor) -> Tensor:
    """A copy of `tensor` in memory. The pages of a memory-mapped source are released at once."""
    if (values := loaded(tensor)) is tensor:
        values = tensor.clone(memory_format=torch.contiguous_format)
        system.drop_pages(tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes())
    return values


def _write_safetensors(tensors: Mapping[str, Tensor], ties: Mapping[str, str], path: Path) -> None:
    """Write a safetensors file one tensor at a time, which the library's writer cannot do.

    Wider dtypes come first, which keeps each tensor aligned.
    """
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **ties}}
    names, end = sorted(tensors, key=lambda name: -tensors[name].element_size()), 0
    for name in names:
        own, start = tensors[name], end
        end += own.nbytes
        header[name] = {"dtype": _DTYPES[own.dtype], "shape": list(own.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with atomic.writing(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            values = _values(tensors[name])
            file.write(bytes_at(values.data_ptr(), values.nbytes))


def _write_folder(
    tensors: Mapping[str, Tensor], ties: Mapping[str, str], folder: Path, shard_bytes: int, config: str | None
) -> None:
    """Write a model folder in the layout of transformers. Other files in it stay, such as a tokeniser's."""
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"{folder} is a file. Name a folder, or a file that ends in .safetensors or .ckpt.")
    shards: list[dict[str, Tensor]] = [{}]
    for name, own in tensors.items():
        if shards[-1] and sum(own.nbytes for own in shards[-1].values()) + own.nbytes > shard_bytes:
            shards.append({})
        shards[-1][name] = own
    count, index = len(shards), folder / f"{_WEIGHTS}.index.json"
    names = [_WEIGHTS] if count == 1 else [f"model-{n:05d}-of-{count:05d}.safetensors" for n in range(1, count + 1)]
    index.unlink(missing_ok=True)  # first, so that no kill leaves it pointing at a mix of old and new shards
    for name, shard in zip(names, shards, strict=True):
        _write_safetensors(shard, ties, folder / name)
    for old in {folder / _WEIGHTS, *folder.glob("model-[0-9]*-of-[0-9]*.safetensors")} - {
        folder / own for own in names
    }:
        old.unlink(missing_ok=True)
    if count > 1:
        homes = {key: name for name, shard in zip(names, shards, strict=True) for key in shard}
        atomic.write_json(
            index, {"metadata": {"total_size": sum(own.nbytes for own in tensors.values())}, "weight_map": homes}, 2
        )
    if config is not None:
        atomic.write_text(folder / "config.json", config)


class _Dropping:
    """Wraps `file`, and after each large write releases the memory-mapped pages of `source`."""

    def __init__(self, file: IO[bytes], source: mapped.MappedFile | None) -> None:
        self._file, self._source = file, source

    def write(self, data: Any) -> int:
        written = self._file.write(data)
        if self._source is not None and written >= 1 << 16:
            system.drop_pages(self._source.address, len(self._source))
        return written

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


def _write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    """Write `checkpoint` as one file. `torch.save` needs all tensors at once, so they first go to a mapped file."""
    found = {gathering.identity(own): own for _, own in tree.places(checkpoint) if _is_large(own)}
    scratch = mapped.create(list(found.values()), str(path.parent))
    source = None if scratch is None else mapped.MappedFile(scratch, private=False)
    copies = dict(found)
    if source is not None and scratch is not None:
        os.unlink(scratch)
        for key, copy in zip(found, source.tensors(list(found.values())), strict=True):
            copies[key] = copy.copy_(_values(found[key]))
            system.drop_pages(source.address, len(source))
    plain = tree.replaced(checkpoint, lambda _, own: copies[gathering.identity(own)] if _is_large(own) else own)
    with atomic.writing(path) as file:
        seals.dump(plain, _Dropping(file, source))  # type: ignore[arg-type]


def _is_large(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized and value.ndim > 0
