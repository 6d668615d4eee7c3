"""`instep export`: a checkpoint to safetensors or one .ckpt, or a folder of predictions to .npy or parquet."""

import argparse
from pathlib import Path
from typing import IO, Any

import numpy as np

from instep.checkpoints import files
from instep.checkpoints.predictions import Predictions, load_predictions
from instep.folders import atomic, locations, locks
from instep.strategies.errors import ConfigError

from . import export_weights
from .columns import Column, Table, Values
from .errors import Parser

_ROW_GROUP_BYTES = 16 << 20
_OF_PREDICTIONS = (".npy", ".parquet")


def main(arguments: list[str]) -> None:
    """The command, with its `arguments`."""
    parser = Parser("instep export", description=__doc__.partition(": ")[2])
    parser.add_argument("source", metavar="SOURCE", help="a checkpoint, a folder of predictions, or a run folder")
    parser.add_argument("out", metavar="OUT", help="a folder, or a .safetensors, .ckpt, .npy or .parquet file")
    parser.add_argument("--submodule", metavar="NAME", help="export only its weights, under its own names")
    parser.add_argument("--shard-gb", type=float, default=5.0, metavar="N", help="the largest file in a folder")
    parser.add_argument("--field", action="append", default=[], metavar="NAME", help="export only these; may repeat")
    parser.add_argument("--loader", type=int, metavar="N", help="which loader's outputs, if there were several")
    given = parser.parse_args(arguments)
    if locations.is_remote(given.out):
        raise ConfigError(f"{given.out} is a URL. Export to this machine, and upload the result.")
    source, out = locations.full(given.source), Path(atomic.absolute(given.out))
    if reason := locks.why_unwritable(out.parent):
        raise ConfigError(f"Nothing can be written in {out.parent} ({reason}). Choose another place.")
    if (checkpoint := _checkpoint_in(source, out)) is None:
        return _export_predictions(given, out)
    if out.suffix.lower() in _OF_PREDICTIONS or given.field or given.loader is not None:
        raise ConfigError(f"{given.source} is a checkpoint. Export it to a folder, a .safetensors file or a .ckpt.")
    if not given.shard_gb > 0:
        raise ConfigError(f"--shard-gb {given.shard_gb:g} must be above 0.")
    return print(
        *export_weights.export(checkpoint, out, given.submodule, int(min(given.shard_gb, 1e9) * 1e9)), sep="\n"
    )


def _checkpoint_in(source: str, out: Path) -> str | None:
    """The checkpoint to export: `source`, or a run folder's newest. None if `out` asks for predictions."""
    if source.endswith(".ckpt") or files.is_checkpoint(source):
        return source
    if out.suffix.lower() in _OF_PREDICTIONS or (out.suffix[1:].isalpha() and not _is_for_weights(out)):
        return None
    if (newest := files.newest_whole([f"{source}/checkpoints", source], for_training=False)) is not None:
        print(f"instep: exporting {newest}")
    return newest


def _is_for_weights(out: Path) -> bool:
    return out.suffix in (".safetensors", ".ckpt") or out.is_dir()


def _export_predictions(given: argparse.Namespace, out: Path) -> None:
    write = {".npy": _write_npy, ".parquet": _write_parquet}.get(out.suffix.lower())
    if write is None or out.is_dir():
        raise ConfigError(
            f"{given.source} holds no checkpoint. For predictions, {given.out} must name a file that ends in .npy or "
            ".parquet."
        )
    if given.submodule is not None:
        raise ConfigError("--submodule is for a checkpoint. Choose among predictions with --field.")
    table = Table(_batches(Path(atomic.absolute(given.source)), given.loader), given.field)
    with atomic.writing(out) as file:
        write(table, file)
    print(f"{out}: {table.rows:,} rows")
    for name, column in table.columns.items():
        axes = " × ".join("varying" if own is None else str(own) for own in column.shape)
        print(f"  {name}: {'text' if column.dtype.kind == 'U' else column.dtype} {axes}".rstrip())


def _batches(source: Path, loader: int | None) -> Predictions:
    in_run = not (source / "manifest.json").exists() and (source / "predictions").is_dir()
    loaded = load_predictions(source / "predictions" if in_run else source)
    loaders: list[Predictions] = loaded if isinstance(loaded, list) else [loaded]
    if loader not in range(len(loaders)) and (loader is not None or len(loaders) != 1):
        raise ConfigError(f"{source} holds the outputs of {len(loaders)} loader(s). Choose one with --loader, from 0.")
    return loaders[loader or 0]


def _write_npy(table: Table, file: IO[bytes]) -> None:
    """Write `table` as .npy: a plain array for one field, and a structured array for several."""
    for name, column in table.columns.items():
        if None in column.shape:
            raise ConfigError(
                f"The samples of `{name}` differ in shape, which a .npy file cannot hold. Export to .parquet, or "
                "choose other fields with --field."
            )
    (first, *others), fields = table.columns.values(), table.columns.items()
    dtype = np.dtype([(name, own.dtype, own.shape) for name, own in fields])
    whole, shape = (dtype, ()) if others else (first.dtype, first.shape)
    header = {"descr": np.lib.format.dtype_to_descr(whole), "fortran_order": False, "shape": (table.rows, *shape)}
    np.lib.format.write_array_header_2_0(file, header)
    for batch in table:
        records = np.empty(len(next(iter(batch.values()))), dtype)
        for name, values in batch.items():
            records[name] = values
        file.write(records.tobytes())


def _write_parquet(table: Table, file: IO[bytes]) -> None:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise ConfigError("Parquet needs pyarrow: install instep with the `tables` extra.") from None
    for name, column in table.columns.items():
        if column.dtype.kind == "c":
            raise ConfigError(f"`{name}` is complex, which parquet cannot hold. Export to .npy.")
    schema = pyarrow.schema([(name, _arrow([], own).type) for name, own in table.columns.items()])
    pending, size = [], 0
    with parquet.ParquetWriter(file, schema) as writer:
        for batch in table:
            pending.append(
                pyarrow.record_batch([_arrow(batch[name], own) for name, own in table.columns.items()], schema)
            )
            size += pending[-1].nbytes + 4096
            if size >= _ROW_GROUP_BYTES:
                writer.write_table(pyarrow.Table.from_batches(pending))
                pending, size = [], 0
        if pending:
            writer.write_table(pyarrow.Table.from_batches(pending))


def _arrow(values: Values, column: Column) -> Any:
    """`values` as an Arrow array, with one level of lists for each axis of a sample."""
    import pyarrow

    axes = len(column.shape)
    if isinstance(values, list):
        blocks = [row[None] for row in values] or [np.empty((0,) * (axes + 1))]
        return pyarrow.concat_arrays([_arrow(block, column) for block in blocks])
    if values.ndim != axes + 1 and values.size:
        raise ConfigError("The samples of a field differ in their number of axes. Choose other fields, with --field.")
    shape = (*values.shape, *[0] * (axes + 1 - values.ndim))
    array = pyarrow.array(values.reshape(-1).astype(np.float32 if column.dtype == np.float16 else column.dtype))
    for axis in reversed(range(1, axes + 1)):
        offsets = np.arange(int(np.prod(shape[:axis])) + 1, dtype=np.int32) * shape[axis]
        array = pyarrow.ListArray.from_arrays(offsets, array)
    return array
