"""Every torch function that applies dropout, rewritten over keyed bits. Each takes the original as `own`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from instep.strategies import tracing_compat

from . import bits
from .draws import ATTENTION
from .ops import keyed_bits

Function = Callable[..., Any]

_SELU_LIMIT = 1.7580993408473766


def _drop(x: Tensor, p: float, axes: int | None = None, alpha: bool = False, kind: str = "dropout") -> Tensor:
    """Dropout on `x`. With `axes`, the mask has only that many leading axes, and is broadcast over the rest."""
    shape = x.shape if axes is None else x.shape[:axes]
    keep = bits.below(keyed_bits(kind, shape, x.device, x), 1 - p)
    mask = (keep if axes is None else keep.view(*shape, *[1] * (x.ndim - axes))).to(x.dtype)
    if not alpha:
        return x * mask.mul_(1 / (1 - p))
    scale = 1 / math.sqrt((_SELU_LIMIT**2 * p + 1) * (1 - p))
    return x * (mask * scale) + (mask - 1 + p) * (_SELU_LIMIT * scale)


def _layer(dimensions: int | None = None, alpha: bool = False, usually: bool = True) -> Function:
    """Rewrite a dropout of `torch.nn.functional`. It drops whole channels of so many `dimensions`, or of any for 0."""

    def rewritten(own: Function, input: Tensor, p: float = 0.5, training: bool = usually, inplace: bool = False) -> Any:
        unbatched = dimensions in (1, 3) and input.ndim == dimensions + 1
        axes = None if dimensions is None else 1 if unbatched else 2
        if not (training and 0 < p < 1) or input.ndim < (axes or 0):
            return own(input, p, training, inplace)
        dropped = _drop(input, p, axes, alpha)
        return input.copy_(dropped) if inplace else dropped

    return rewritten


def _operator(channels: bool = False, alpha: bool = False, inplace: bool = False) -> Function:
    def rewritten(own: Function, input: Tensor, p: float, train: bool) -> Any:
        if not (train and 0 < p < 1):
            return own(input, p, train)
        dropped = _drop(input, p, 2 if channels else None, alpha)
        return input.copy_(dropped) if inplace else dropped

    return rewritten


def _attention(
    own: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """`scaled_dot_product_attention` in plain operations, since a fused kernel draws its own dropout mask."""
    if not 0 < dropout_p < 1:
        return own(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    scores = query * (query.shape[-1] ** -0.5 if scale is None else scale) @ key.transpose(-2, -1)
    dtype, scores = scores.dtype, scores.to(torch.promote_types(scores.dtype, torch.float32))
    if is_causal:
        scores = scores + scores.new_full(scores.shape[-2:], -math.inf).triu(1)
    if attn_mask is None:
        weights = scores.softmax(-1)
    else:
        added = torch.where(attn_mask, 0.0, -math.inf) if attn_mask.dtype == torch.bool else attn_mask
        weights = tracing_compat.safe_softmax(scores + added)
    return _drop(weights.to(dtype), dropout_p, kind=ATTENTION) @ value


def _attention_in_layer(*args: Any, **kwargs: Any) -> Any:
    return _attention(functional.scaled_dot_product_attention, *args, **kwargs)


def _dropout_in_layer(input: Tensor, p: float) -> Tensor:
    return _drop(input, p) if p < 1 else input * 0


_MULTI_HEAD = tracing_compat.with_other_globals(
    functional.multi_head_attention_forward,
    dropout=_dropout_in_layer,
    scaled_dot_product_attention=_attention_in_layer,
    _check_key_padding_mask=tracing_compat.check_key_padding_mask,
)


def _multi_head(own: Function, *args: Any, **kwargs: Any) -> Any:
    return _MULTI_HEAD(*args, **kwargs)


def _recurrent(own: Function, *args: Any) -> Any:
    """Run an RNN one layer at a time, since the kernel for several layers draws its own dropout masks."""
    packed = isinstance(args[3], Sequence)
    (x, *sizes), (state, weights, biases, layers, p, train, both_ways, *rest) = args[: 1 + packed], args[1 + packed :]
    if not (train and 0 < p < 1 and layers > 1):
        return own(*args)
    each, directions, states = len(weights) // layers, 1 + both_ways, []
    for layer in range(layers):
        rows = slice(layer * directions, (layer + 1) * directions)
        start = state[rows] if isinstance(state, Tensor) else [part[rows] for part in state]
        own_weights = weights[layer * each : (layer + 1) * each]
        x, *last = own(_drop(x, p) if layer else x, *sizes, start, own_weights, biases, 1, 0.0, train, both_ways, *rest)
        states.append(last)
    return x, *map(torch.cat, zip(*states, strict=True))


REWRITTEN: dict[Any, Function] = {
    functional.dropout: _layer(),
    functional.dropout1d: _layer(1),
    functional.dropout2d: _layer(2),
    functional.dropout3d: _layer(3),
    functional.alpha_dropout: _layer(alpha=True, usually=False),
    functional.feature_alpha_dropout: _layer(0, alpha=True, usually=False),
    functional.scaled_dot_product_attention: _attention,
    functional.multi_head_attention_forward: _multi_head,
    torch.lstm: _recurrent,
    torch.gru: _recurrent,
    torch.rnn_tanh: _recurrent,
    torch.rnn_relu: _recurrent,
    **{
        getattr(torch, f"{name}dropout{end}"): _operator("feature" in name, "alpha" in name, bool(end))
        for name in ("", "feature_", "alpha_", "feature_alpha_")
        for end in ("", "_")
    },
}
