"""Which layers tensor parallelism splits, and how: from the user's plan, or from a transformers model's own."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import nn

from instep.strategies import submodules
from instep.strategies.errors import ConfigError, did_you_mean, listed, suggest

COLUMNS, ROWS, SUMMED = "colwise", "rowwise", "replicated_with_grad_allreduce"
COLUMNS_ALONE, ROWS_ALONE = "colwise_gather_output", "rowwise_split_input"
STYLES = (COLUMNS, ROWS, COLUMNS_ALONE, ROWS_ALONE, SUMMED)
"""The styles that a plan may use, named as in transformers."""
_OLDER_NAMES = {"colwise_rep": COLUMNS_ALONE, "rowwise_rep": ROWS_ALONE}
HEAD_COUNTS = (
    *("num_attention_heads", "num_heads", "n_heads", "n_head", "nhead", "heads"),
    *("num_key_value_heads", "num_kv_heads", "n_kv_heads", "kv_heads"),
)


def checked(plan: Any) -> dict[str, str] | None:
    """The argument `plan` as a dict, or None for "auto"."""
    if plan == "auto":
        return None
    if not isinstance(plan, Mapping):
        raise ConfigError(f"tensor_plan={plan!r} must be 'auto' or a mapping such as {{'layers.*.up': 'colwise'}}.")
    styles = {str(pattern): _OLDER_NAMES.get(str(style), str(style)) for pattern, style in plan.items()}
    for pattern, style in styles.items():
        if style not in STYLES:
            raise ConfigError(f"tensor_plan gives `{pattern}` the style {style!r}.{suggest(style, STYLES)}")
    return styles


def resolve(model: nn.Module, given: Mapping[str, str] | None, ranks: int) -> dict[str, str]:
    """The style of each layer of `model` to split over `ranks` ranks, from the `given` plan or else the model's own."""
    modules = dict(model.named_modules())
    uses = Counter(own for _, own in model.named_parameters(remove_duplicate=False))

    def problem(name: str, style: str) -> str | None:
        layer = modules[name]
        if style == SUMMED:
            return None
        if style not in STYLES or not isinstance(layer, nn.Linear) or not _is_plain(layer):
            return f"it is a {type(layer).__name__}, and only a plain nn.Linear can be split"
        if any(uses[own] > 1 for own in layer.parameters()):
            return "its weight is tied to another"
        return _undivided(layer, style, ranks) if style in (COLUMNS_ALONE, ROWS_ALONE) else None

    plan = _own_plan(modules) if given is None else _by_name(modules, given)
    problems = {name: own for name, style in plan.items() if (own := problem(name, style))}
    if problems and given is not None:
        name = next(iter(problems))
        raise ConfigError(f"tensor_plan names `{name}`, but {problems[name]}. Leave it out of the plan.")
    whole = {_parent(name) for name in problems if plan[name] not in (COLUMNS_ALONE, ROWS_ALONE)}
    if given is None:  # a parameter that the plan does not know may lie between a pair
        pairs, planned = (
            {_parent(name) for name, style in plan.items() if style == COLUMNS},
            tuple(f"{n}." for n in plan),
        )
        whole |= {own for own in pairs if not all(n.startswith(planned) for n, _ in modules[own].named_parameters(own))}
    plan = {name: style for name, style in plan.items() if name not in problems and _parent(name) not in whole}
    if not plan:
        raise ConfigError(
            f"tensor_parallel={ranks}, but the model has no plan of its own that instep can follow. Give one, such as "
            "tensor_plan={'layers.*.up': 'colwise', 'layers.*.down': 'rowwise'}."
        )
    _check_arithmetic(modules, plan, ranks)
    return plan


def _is_plain(layer: nn.Linear) -> bool:
    return type(layer).forward is nn.Linear.forward and dict(layer.named_parameters()).keys() <= {"weight", "bias"}


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _matching(modules: Mapping[str, nn.Module], pattern: str) -> list[str]:
    return [name for name in modules if name and submodules.matches(name, pattern)]


def _by_name(modules: Mapping[str, nn.Module], given: Mapping[str, str]) -> dict[str, str]:
    plan: dict[str, str] = {}
    for pattern, style in given.items():
        if not (names := _matching(modules, pattern)):
            hint = did_you_mean(pattern, modules)
            raise ConfigError(
                f"tensor_plan names `{pattern}`, which is no submodule.{hint} Names start at your module."
            )
        plan |= dict.fromkeys(names, style)
    return plan


def _own_plan(modules: Mapping[str, Any]) -> dict[str, str]:
    """The plan that the transformers models among `modules` declare. Embeddings are left to FSDP."""
    plan: dict[str, str] = {}
    for path, module in modules.items():
        is_base = hasattr(module, "base_model_prefix") and module.base_model is module
        patterns = getattr(module.config, "base_model_tp_plan", None) if is_base else None
        for pattern, style in {**(patterns or {}), **(vars(type(module)).get("_tp_plan") or {})}.items():
            pattern = f"{path}.{pattern}".lstrip(".")
            names = [name for name in _matching(modules, pattern) if not isinstance(modules[name], nn.Embedding)]
            plan |= dict.fromkeys(names, _OLDER_NAMES.get(style, style))
    return plan


def _undivided(layer: Any, style: str, ranks: int) -> str | None:
    count, what = (layer.out_features, "outputs") if style.startswith(COLUMNS) else (layer.in_features, "inputs")
    return f"its {count} {what} cannot be split over {ranks} ranks" if count % ranks else None


def _check_arithmetic(modules: Mapping[str, nn.Module], plan: Mapping[str, str], ranks: int) -> None:
    for name, style in plan.items():
        if style not in (COLUMNS, ROWS):
            continue
        parent = modules[_parent(name)]
        holders = [parent, getattr(parent, "config", None)][: 1 + hasattr(parent, "head_dim")]
        found = [(key, getattr(holder, key, None)) for holder in holders for key in HEAD_COUNTS]
        counts = {key: own for key, own in found if type(own) is int}
        for key, count in counts.items():
            if count % ranks:
                fitting = [str(own) for own in range(1, count + 1) if not any(each % own for each in counts.values())]
                raise ConfigError(
                    f"tensor_parallel={ranks} does not divide the heads of `{_parent(name)}`: {key} is {count}, and "
                    f"{count} / {ranks} = {count / ranks:g}. Choose from: {listed(fitting, quoted=False, most=12)}."
                )
        if problem := _undivided(modules[name], style, ranks):
            raise ConfigError(f"tensor_parallel={ranks} does not fit `{name}`: {problem}. Choose a divisor of that.")
