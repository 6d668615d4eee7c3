"""torch's random functions, rewritten over keyed bits. Each takes the function that it replaces as `own`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional, init

from instep.strategies import torch_compat, tracing_compat

from . import bits
from .draws import ACROSS_LAST_AXIS
from .ops import keyed_bits, noise_now

Function = Callable[..., Any]
Fill = Callable[..., Tensor]
"""Makes noise like a tensor, given that tensor, the values that the noise is for if any, and distribution arguments."""

_RANDPERM, _MULTINOMIAL = ACROSS_LAST_AXIS


def _unit(kind: str, like: Tensor, values: Tensor | None, own_dtype: bool = False) -> Tensor:
    """Uniform numbers in the shape of `like`, in float32 or wider unless they have its `own_dtype`."""
    wide = like.dtype == torch.float64
    dtype = like.dtype if own_dtype or wide else torch.float32
    return bits.uniform(keyed_bits(kind, like.shape, like.device, values, wide), dtype)


def _uniform(like: Tensor, values: Tensor | None, low: float = 0, to: float = 1, **named: float) -> Tensor:
    if like.is_complex():
        return torch.view_as_complex(_uniform(torch.view_as_real(like), values, low, to, **named))
    if not like.is_floating_point():
        raise RuntimeError(f"Uniform noise needs a floating-point tensor, and got {like.dtype}.")
    low = named.get("from", low)
    return _unit("uniform noise", like, values, own_dtype=True) * (to - low) + low


def _normal(like: Tensor, values: Tensor | None, mean: float | Tensor = 0, std: float | Tensor = 1) -> Tensor:
    if like.is_complex():
        return torch.view_as_complex(_normal(torch.view_as_real(like), values, 0, std * math.sqrt(0.5))) + mean
    if not like.is_floating_point() or (not isinstance(std, Tensor) and std < 0):
        raise RuntimeError(f"Normal noise needs a floating-point tensor and std >= 0, and got {like.dtype} and {std}.")
    noise = bits.normal(_unit("normal noise", like, values))
    standard = not isinstance(mean, Tensor) and not isinstance(std, Tensor) and mean == 0 and std == 1
    return noise if standard else noise * std + mean


def _integers(like: Tensor, values: Tensor | None, low: int, high: int) -> Tensor:
    if low >= high:
        raise RuntimeError(f"Random integers need low < high, and got {low} and {high}.")
    return (keyed_bits("`randint`", like.shape, like.device, values, wide=True) >> 1) % (high - low) + low


def _bernoulli(like: Tensor, values: Tensor | None, p: Any = 0.5) -> Tensor:
    if not isinstance(p, Tensor) and not 0 <= p <= 1:
        raise RuntimeError(f"`bernoulli` needs a probability from 0 to 1, and got {p}.")
    if isinstance(p, Tensor):
        torch_compat.assert_all((p >= 0) & (p <= 1), "`bernoulli` needs probabilities from 0 to 1.")
    values = p if isinstance(p, Tensor) and p.ndim == like.ndim else values
    return _unit("`bernoulli`", like, values) < p  # type: ignore[no-any-return]


def _exponential(like: Tensor, values: Tensor | None, lambd: float = 1) -> Tensor:
    return _unit("exponential noise", like, values).log_() / -lambd


def _cauchy(like: Tensor, values: Tensor | None, median: float = 0, sigma: float = 1) -> Tensor:
    return ((_unit("Cauchy noise", like, values) - 0.5) * math.pi).tan() * sigma + median


def _log_normal(like: Tensor, values: Tensor | None, mean: float = 1, std: float = 2) -> Tensor:
    return _normal(like, values, mean, std).exp()


def _geometric(like: Tensor, values: Tensor | None, p: float) -> Tensor:
    return (_unit("geometric noise", like, values).log() / math.log1p(-p)).ceil()


def _filled(tensor: Tensor, noise: Tensor, requires_grad: bool = False) -> Tensor:
    tensor = tensor.copy_(noise.detach())
    return tensor.requires_grad_() if requires_grad else tensor


def _in_place(fill: Fill) -> Function:
    return lambda own, tensor, *args, **kwargs: _filled(tensor, fill(tensor, None, *args, **kwargs))


def _new(fill: Fill) -> Function:
    def rewritten(own: Function, *size: Any, requires_grad: bool = False, **options: Any) -> Tensor:
        tensor = torch.empty(*size, **options)
        return _filled(tensor, fill(tensor, None), requires_grad)

    return rewritten


def _like(fill: Fill) -> Function:
    def rewritten(own: Function, input: Tensor, requires_grad: bool = False, **options: Any) -> Tensor:
        tensor = torch.empty_like(input, **options)
        return _filled(tensor, fill(tensor, input), requires_grad)

    return rewritten


def _limits(given: Sequence[Any], options: dict[str, Any]) -> tuple[Any, Any]:
    """`low` and `high`, of which the first may be left out. Either may be among the `options`."""
    limits = [*given, *[options.pop(name) for name in ("low", "from", "high", "to") if name in options]]
    return (0, limits[0]) if len(limits) == 1 else (limits[0], limits[1])


def _randint(own: Function, *args: Any, requires_grad: bool = False, **options: Any) -> Tensor:
    size, limits = (options.pop("size"), args) if "size" in options else (args[-1], args[:-1])
    low, high = _limits(limits, options)
    if options.get("dtype") is None and options.get("out") is None:
        options["dtype"] = torch.int64
    tensor = torch.empty(size, **options)
    return _filled(tensor, _integers(tensor, None, low, high), requires_grad)


def _randint_like(own: Function, input: Tensor, *limits: Any, requires_grad: bool = False, **options: Any) -> Tensor:
    low, high = _limits(limits, options)
    tensor = torch.empty_like(input, **options)
    return _filled(tensor, _integers(tensor, input, low, high), requires_grad)


def _random_(own: Function, tensor: Tensor, *limits: Any, **options: Any) -> Any:
    given = [*limits, *options.values()]
    if not given and tensor.dtype == torch.int64:  # a seed, such as a DataLoader takes
        limits = (0, 2**63 - 1)
    elif not given or None in given:
        return own(tensor, *limits, **options)
    return _filled(tensor, _integers(tensor, None, *_limits(limits, options)))


def _bernoulli_of(own: Function, input: Tensor, p: float | None = None, out: Tensor | None = None) -> Tensor:
    tensor = torch.empty_like(input) if out is None else out.resize_(input.shape)
    return _filled(tensor, _bernoulli(input, input, input if p is None else p))


def _normal_of(own: Function, mean: Any = 0.0, std: Any = 1.0, size: Any = None, **options: Any) -> Tensor:
    given, requires_grad = [each for each in (mean, std) if isinstance(each, Tensor)], options.pop("requires_grad", 0)
    if size is not None:
        tensor, values = torch.empty(size, **options), None
    else:
        values = given[0] + given[1] if len(given) == 2 else given[0]
        tensor = torch.empty_like(values) if options.get("out") is None else options["out"].resize_(values.shape)
    return _filled(tensor, _normal(tensor, values, mean, std), requires_grad)


def _randperm(own: Function, n: int, **options: Any) -> Tensor:
    options["dtype"] = options.get("dtype") or torch.int64
    tensor = torch.empty(n, **options)
    return _filled(tensor, keyed_bits(_RANDPERM, tensor.shape, tensor.device, wide=True).argsort())


def _multinomial(own: Function, input: Tensor, num_samples: int, replacement: bool = False, out: Any = None) -> Any:
    if input.ndim not in (1, 2) or not 0 < num_samples <= (math.inf if replacement else input.shape[-1]):
        return own(input, num_samples, replacement)
    weights = input.detach().to(torch.promote_types(input.dtype, torch.float32))
    valid = (weights.isfinite() & (weights >= 0)).all(-1) & (weights.sum(-1) > 0)
    torch_compat.assert_all(valid, "`multinomial` needs finite weights of at least 0, and one above 0 in each row.")
    if replacement and num_samples > 1:
        limits = weights.cumsum(-1)
        places = _unit(_MULTINOMIAL, weights.new_empty(*weights.shape[:-1], num_samples), weights) * limits[..., -1:]
        chosen = torch.searchsorted(limits, places)
    else:
        chosen = (weights / -_unit(_MULTINOMIAL, weights, weights).log_()).topk(num_samples).indices
    return chosen if out is None else out.resize_(chosen.shape).copy_(chosen)


def _gumbel_softmax(
    own: Function, logits: Tensor, tau: Any = 1, hard: bool = False, eps: Any = 0, dim: int = -1
) -> Any:
    soft = ((logits - _exponential(logits, logits).log().to(logits.dtype)) / tau).softmax(dim)
    return torch.zeros_like(soft).scatter_(dim, soft.argmax(dim, True), 1.0) - soft.detach() + soft if hard else soft


def _rrelu(
    own: Function,
    input: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
) -> Any:
    if not training:
        return own(input, lower, upper, training, inplace)
    slopes = torch.where(input > 0, 1, _uniform(input, input, lower, upper))
    return input.mul_(slopes) if inplace else input * slopes


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _row_by_row(own: Function, *parameters: Tensor) -> Any:
    """Run torch's sampler on the host with a seed for each sample, since it uses a varying count of random numbers."""
    like, *others = (each.cpu() for each in torch.broadcast_tensors(*parameters))
    with tracing_compat.without_torch_function():
        noise = noise_now(f"`{own.__name__.lstrip('_')}`", like.shape, like.device, like)
    axis = min(noise.given, default=None)
    if axis is None:
        return own(like, *others, generator=torch.Generator().manual_seed(noise.key)).to(parameters[0].device)
    rows = zip(noise.given[axis].tolist(), *(each.split(1, axis) for each in (like, *others)), strict=True)
    drawn = [own(*row, generator=torch.Generator().manual_seed(seed)) for seed, *row in rows]
    return torch.cat(drawn, axis).to(parameters[0].device)


def _initialiser(fill: Fill, *names: str) -> Function:
    def rewritten(own: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        _filled(tensor.detach(), fill(tensor, None, *args, *[kwargs[name] for name in names if name in kwargs]))
        return tensor

    return rewritten


REWRITTEN: dict[Any, Function] = {
    torch.rand: _new(_uniform),
    torch.randn: _new(_normal),
    torch.randint: _randint,
    torch.rand_like: _like(_uniform),
    torch.randn_like: _like(_normal),
    torch.randint_like: _randint_like,
    torch.randperm: _randperm,
    torch.normal: _normal_of,
    torch.bernoulli: _bernoulli_of,
    torch.multinomial: _multinomial,
    Tensor.bernoulli: _bernoulli_of,
    Tensor.multinomial: _multinomial,
    Tensor.uniform_: _in_place(_uniform),
    Tensor.normal_: _in_place(_normal),
    Tensor.bernoulli_: _in_place(_bernoulli),
    Tensor.exponential_: _in_place(_exponential),
    Tensor.cauchy_: _in_place(_cauchy),
    Tensor.log_normal_: _in_place(_log_normal),
    Tensor.geometric_: _in_place(_geometric),
    Tensor.random_: _random_,
    functional.gumbel_softmax: _gumbel_softmax,
    functional.rrelu: _rrelu,
    init.uniform_: _initialiser(_uniform, "a", "b"),
    init.normal_: _initialiser(_normal, "mean", "std"),
    **dict.fromkeys((torch.poisson, torch.binomial, *tracing_compat.REJECTION_SAMPLERS), _row_by_row),
}
