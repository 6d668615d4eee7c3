"""The one way to get keyed bits. In a compiled step it is two operators, so that the step stays one graph."""

from collections.abc import Sequence

import torch
from torch import Tensor

from instep.strategies import tracing_compat

from . import bits, sites
from .draws import Draw, Draws, Noise, noise_of
from .sites import Site

_NOT_CAPTURED = torch.Tag.cudagraph_unsafe

_traced: list[tuple[str, Site, int, list[int]]] = []
"""Each draw that has been compiled: its kind, site and count of axes, and the numbers of its graph's draws."""


def noise_now(kind: str, shape: Sequence[int], device: torch.device, values: Tensor | None = None) -> Noise:
    """The next draw's noise, outside compiled code. The arguments are those of `keyed_bits`."""

    def describe(draws: Draws) -> Draw:
        return Draw(draws.next_call(kind, sites.running(), len(shape)), tuple(shape), device)

    return noise_of(describe, values)


def keyed_bits(
    kind: str, shape: Sequence[int], device: torch.device, values: Tensor | None = None, wide: bool = False
) -> Tensor:
    """The next draw's random integers.

    Args:
        kind: What the draw is, for a message.
        shape: The result's shape.
        device: The result's device.
        values: What the noise is for, if anything. A probe reads the order of the samples from it.
        wide: Whether each has 64 bits, and not 32.
    """
    if not torch.compiler.is_compiling():
        return bits.bits_of(bits.words_of(shape, *noise_now(kind, shape, device, values)), shape, device, wide)
    words = _words(torch.empty(0, device="cpu"), _trace(kind, len(shape)), list(shape), str(device))
    return _bits(words, list(shape), device, wide)  # type: ignore[no-any-return]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _trace(kind: str, axes: int) -> int:
    graph, site = sites.traced()
    siblings: list[int] = vars(graph).setdefault("instep_draws", [])
    siblings.append(len(_traced))
    _traced.append((kind, site, axes, siblings))
    return siblings[-1]


# The tag and the host tensor make activation checkpointing restore the host generator before it repeats this.
@torch.library.custom_op(
    "instep::noise_words", mutates_args=(), tags=(_NOT_CAPTURED, torch.Tag.nondeterministic_seeded)
)
def _words(on_host: Tensor, number: int, shape: list[int], target: str) -> Tensor:
    def describe(draws: Draws) -> Draw:
        if number not in draws.ahead:  # the graph has begun a run
            outer = sites.running()
            for own in _traced[number][-1]:
                kind, site, axes, _ = _traced[own]
                draws.ahead[own] = draws.next_call(kind, site.inside(outer), axes)
        return Draw(draws.ahead.pop(number), tuple(shape), torch.device(target))

    with tracing_compat.without_torch_function():
        return bits.words_of(shape, *noise_of(describe))


@torch.library.custom_op("instep::noise_bits", mutates_args=(), tags=(_NOT_CAPTURED,))
def _bits(words: Tensor, shape: list[int], target: torch.device, wide: bool) -> Tensor:
    """`bits.bits_of` as an opaque operator, since a C++ compiler may assume that integers do not overflow."""
    with tracing_compat.without_torch_function():
        return bits.bits_of(words, shape, target, wide)


@_words.register_fake
def _(on_host: Tensor, number: int, shape: list[int], target: str) -> Tensor:
    return on_host.new_empty(sum(shape) if shape else 1, dtype=torch.int64)


@_bits.register_fake
def _(words: Tensor, shape: list[int], target: torch.device, wide: bool) -> Tensor:
    return torch.empty(shape, dtype=torch.int64 if wide else torch.int32, device=target)
