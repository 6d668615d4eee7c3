"""Joins the outputs of a batch's parts: samples are concatenated, means weighted, counts added, constants kept."""

import warnings
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from instep.strategies import tree
from instep.strategies.errors import ConfigError

from .batches import SCALARS, has_rows, parts_of

_VALUE = -1
"""A marker used instead of a dimension: the value itself grows with the samples, as a count does."""


class Merger:
    """Merges the outputs of one step, and remembers which of their parts grow with the number of samples.

    Pieces of equal size cannot show that. Two tensors of 4 values may hold 4 samples each, or the means of 4 classes,
    and two equal numbers may be counts or a constant. The step is then tried once on another number of samples.
    """

    def __init__(self) -> None:
        self._grows: dict[str, int | None] = {}
        """By path: the dimension that grows, `_VALUE`, or None if nothing does."""
        self._guessed: set[str] = set()

    def merge(
        self,
        outputs: Sequence[Any],
        sizes: Sequence[int],
        weights: Sequence[float] | None = None,
        trial: Callable[[], Any] | None = None,
        path: str = "output",
    ) -> Any:
        """What the step would have returned for the whole batch.

        Args:
            outputs: One for each piece.
            sizes: The number of samples in each piece.
            weights: Each piece's weight in a mean. By default the sizes.
            trial: Gives the output for another number of samples, or None if it cannot. With no trial, as for
                collated batches, a length that equals the size is taken for samples.
            path: Names the outputs in messages.
        """
        self._trial, self._whole = trial, (next((own for own in outputs if own is not None), None), path)
        try:
            return self._merge(outputs, sizes, sizes if weights is None else weights, path)
        finally:
            self._trial, self._whole = None, (None, path)

    def _merge(self, outputs: Sequence[Any], sizes: Sequence[int], weights: Sequence[float], path: str) -> Any:
        present = [index for index, output in enumerate(outputs) if output is not None]
        if len(present) < 2:
            return outputs[present[0]] if present else None
        outputs, sizes = [outputs[index] for index in present], [sizes[index] for index in present]
        weights = [weights[index] for index in present]
        first, parts = outputs[0], [parts_of(output) for output in outputs]
        if all(isinstance(output, np.ndarray) and output.dtype.kind in "biufc" for output in outputs):
            return self._merge([torch.as_tensor(output) for output in outputs], sizes, weights, path).numpy()
        if all(isinstance(output, np.ndarray) for output in outputs):
            return np.concatenate(outputs) if self._are_samples(outputs, sizes, path) else first
        if all(isinstance(output, Tensor) for output in outputs):
            merged = self._merge_tensors([output.to(first.device) for output in outputs], sizes, weights, path)
            if merged is not None:
                return merged
        elif type(first) in (list, tuple) and self._are_samples(outputs, sizes, path):
            return type(first)(chain.from_iterable(outputs))
        elif parts[0] is not None:
            if all(own is not None and own.keys() == parts[0].keys() for own in parts):
                columns = {key: [own[key] for own in parts if own] for key in parts[0]}
                joined = {key: self._merge(own, sizes, weights, f"{path}[{key!r}]") for key, own in columns.items()}
                return tree.rebuild(first, joined)
        elif all(map(_is_whole_number, outputs)):
            return sum(outputs) if self._are_counts(len(set(outputs)) > 1, not first, False, path) else first
        elif all(output is first or (isinstance(output, SCALARS) and output == first) for output in outputs):
            return first
        elif all(isinstance(output, int | float | np.floating) and not isinstance(output, bool) for output in outputs):
            return _mean(outputs, weights)
        raise ConfigError(
            f"`{path}` ({type(first).__name__}) differs between the parts of a batch in a way that cannot be merged. "
            "Return tensors or lists with an entry for each sample, numbers, or values that are the same for every "
            "piece."
        )

    def _are_samples(self, lists: Sequence[Any], sizes: Sequence[int], path: str) -> bool:
        if len({len(items) for items in lists}) > 1:
            self._grows[path] = 0
        fits = all(len(items) == size for items, size in zip(lists, sizes, strict=True))
        if path not in self._grows and (
            len(set(sizes)) > 1 or not len(lists[0]) or (type(lists[0]) is tuple and not fits)
        ):
            return False
        guess = fits and not all(has_rows(item, (sizes[0],)) for items in lists for item in items)
        return self._growth(path, 0 if guess else None, doubtful=fits) is not None

    def _are_counts(self, differ: bool, are_zero: bool, guess: bool, path: str) -> bool:
        if differ:
            self._grows[path] = _VALUE
        return (are_zero and not differ) or self._growth(path, _VALUE if guess else None, doubtful=True) == _VALUE

    def _merge_tensors(
        self, tensors: list[Tensor], sizes: Sequence[int], weights: Sequence[float], path: str
    ) -> Tensor | None:
        first = tensors[0]
        joinable = [
            dim for dim in range(first.ndim) if len({(t.ndim, t.shape[:dim], t.shape[dim + 1 :]) for t in tensors}) == 1
        ]
        fitting = next((dim for dim in joinable if [tensor.shape[dim] for tensor in tensors] == list(sizes)), None)
        if len({tensor.shape for tensor in tensors}) > 1:
            if fitting is None and 0 not in joinable:
                return None
            self._grows[path] = fitting or 0
        elif first.ndim and len(set(sizes)) == 1:
            self._growth(path, fitting, doubtful=fitting is not None)
        dim = self._grows.get(path, fitting)
        if dim is not None and dim in joinable:
            return torch.cat(tensors, dim)
        if first.is_floating_point() or first.is_complex():
            mean: Tensor = _mean(tensors, weights)
            return mean
        differ = not all(torch.equal(tensor, first) for tensor in tensors)
        return torch.stack(tensors).sum(0) if self._are_counts(differ, not first.any(), True, path) else first

    def _growth(self, path: str, guess: int | None, doubtful: bool) -> int | None:
        """What grows at `path`. If the trial cannot tell, that is `guess`, with a warning if it is `doubtful`."""
        if path not in self._grows and path not in self._guessed and self._trial is not None:
            self._learn(self._whole[0], self._trial(), self._whole[1])
            if path not in self._grows:
                self._guessed.add(path)
                taken = {None: "the same for the whole batch", _VALUE: "a count"}.get(
                    guess, "one entry for each sample"
                )
                if doubtful:
                    warnings.warn(
                        f"The parts of a batch do not show what the step's `{path}` is, and the step could not be "
                        f"tried on another size. It is taken to be {taken}. If that is wrong, log it with `self.log` "
                        "instead.",
                        stacklevel=1,
                    )
        return self._grows.get(path, guess)

    def _learn(self, usual: Any, other: Any, path: str) -> None:
        """Record which parts grow, by comparing the `usual` output with an `other` one for a different batch size."""
        if isinstance(usual, Tensor | np.ndarray) and type(other) is type(usual) and usual.ndim == other.ndim:
            dims = [dim for dim in range(usual.ndim) if usual.shape[dim] != other.shape[dim]]
            self._grows.setdefault(path, dims[0] if dims else None if usual.tolist() == other.tolist() else _VALUE)
        elif _is_whole_number(usual) and _is_whole_number(other):
            self._grows.setdefault(path, _VALUE if usual != other else None)
        elif (ours := parts_of(usual)) is not None and (theirs := parts_of(other)) is not None:
            self._grows.setdefault(path, 0 if len(ours) != len(theirs) else None)
            for key in ours if ours.keys() == theirs.keys() else ():
                self._learn(ours[key], theirs[key], f"{path}[{key!r}]")


def _is_whole_number(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _mean(values: Sequence[Any], weights: Sequence[float]) -> Any:
    total = sum(weights)
    return (
        sum(v * (weight / total) for v, weight in zip(values, weights, strict=True) if weight) if total else values[0]
    )
