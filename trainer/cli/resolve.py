"""From a composed config to plain values."""

import os
import re
import sys
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from instep.folders import atomic, claims, locations, starts
from instep.strategies import tree
from instep.strategies.errors import ConfigError

from .hydra_compat import current_reading
from .yaml_files import MAX_DEPTH, MAX_VALUES, TOO_MUCH

_PATH_KEYS = ("path", "dir", "root", "file", "folder")
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.\[\]-]+)\s*[,}]")
_LOOKUP = 10  # resolving one interpolation takes about as long as reading this many values


def working_folder() -> str:
    """Where the command was given, even if Hydra has since changed the folder."""
    return str(HydraConfig.get().runtime.cwd) if HydraConfig.initialized() else os.getcwd()


def run_folder(config: DictConfig) -> str:
    """Check the shape of `config`, and return the folder that its run asks for."""
    if isinstance(config.get("experiment"), DictConfig):
        raise ConfigError(
            "The experiment's settings lie under `experiment`. Start its file with `# @package _global_`."
        )
    _check_expansion(OmegaConf.to_container(config))
    for group in ("model", "trainer"):
        if not isinstance(config.get(group), DictConfig) or not config[group]:
            raise ConfigError(f"The config has no `{group}`. Choose one, with {group}=NAME or in the experiment.")
    folder = str(OmegaConf.to_container(config.trainer).get("default_root_dir"))  # type: ignore[union-attr]
    if HydraConfig.initialized():
        own_folder = OmegaConf.to_container(HydraConfig.get().run)["dir"]  # type: ignore[index,call-overload]
        folder = folder if "default_root_dir" in own_folder else own_folder
    claims.require_local(folder)
    if config.get("ckpt_path") in ("last", "best") and "${now:" in folder:
        raise ConfigError(
            f"ckpt_path={config.ckpt_path} looks in the run folder, and a time-stamped one is always empty. "
            "Name the folder, as in trainer.default_root_dir=outputs/mine, or use `instep resume RUN`."
        )
    if HydraConfig.initialized():
        return str(HydraConfig.get().runtime.output_dir)
    return atomic.absolute(str(config.trainer.get("default_root_dir") or "."))


def resolve(config: DictConfig) -> dict[str, Any]:
    """The plain values of `config`, with paths that hold in any working folder."""
    start = working_folder()
    try:
        settings: Any = _tidy(OmegaConf.to_container(config, resolve=True, throw_on_missing=True), start)
    except OmegaConfBaseException as error:
        raise ConfigError(f"{current_reading().place_of(str(error.full_key))}: {str(error).splitlines()[0]}") from None
    for key in ("ckpt_path", "output_dir"):
        if settings.get(key) not in (None, "last", "best") and not locations.is_remote(str(settings.get(key))):
            settings[key] = os.path.join(start, os.path.expanduser(str(settings[key])))
    if start not in sys.path:
        sys.path.append(start)  # for the user's own `_target_`s; last, so that their files shadow no library
    return settings  # type: ignore[no-any-return]


def links_of(config: DictConfig) -> dict[str, Any]:
    """The interpolations in `config`, by dotted key."""
    return {key: own for key, own in starts.flattened(OmegaConf.to_container(config)).items() if "${" in str(own)}


def names_a_path(key: str) -> bool:
    """Whether the dotted `key` is one such as `data.path` or `model.vocab_file`."""
    return re.split("[._]", key)[-1].removesuffix("s") in _PATH_KEYS


def _tidy(node: Any, start: str, key: str = "") -> Any:
    """`node` with the text `None` as null, and its paths made absolute if Hydra has changed the working folder."""
    if isinstance(node, dict | list) and (parts := tree.children(node)):
        named = isinstance(node, dict)  # a list's items go by the list's key
        return tree.rebuild(node, {at: _tidy(part, start, str(at) if named else key) for at, part in parts.items()})
    if isinstance(node, str) and node != "None" and names_a_path(key):
        moved = os.getcwd() != start and key != "ckpt_path" and os.path.exists(os.path.join(start, node))
        return os.path.join(start, node) if moved else node
    return None if node == "None" else node


def _check_expansion(root: Any) -> None:
    """Refuse a config that its interpolations would expand past the limits. It counts before resolving any."""
    sizes: dict[tuple[str, ...], int] = {}

    def size(at: tuple[str, ...], depth: int) -> int:
        if at not in sizes:
            sizes[at], node = 0, _select(root, at)  # OmegaConf reports a circle itself
            parts = [(*at, str(key)) for key in tree.children(node) or ()]
            targets = [
                (*at[: len(at) - len(dots) if dots else 0], *re.findall(r"[\w-]+", key))
                for dots, key in (_REFERENCE.findall(node) if isinstance(node, str) else ())
            ]
            if depth <= 2 * MAX_DEPTH:
                sizes[at] = 1 + _LOOKUP * len(targets) + sum(size(own, depth + 1) for own in (*parts, *targets))
            if depth > 2 * MAX_DEPTH or sizes[at] > 2 * MAX_VALUES:
                raise ConfigError(
                    f"With its interpolations, {current_reading().place_of('.'.join(at)) if at else 'the config'} is "
                    f"far past the limits of {MAX_VALUES:,} values and {MAX_DEPTH} levels. {TOO_MUCH}"
                )
        return sizes[at]

    size((), 0)


def _select(node: Any, at: tuple[str, ...]) -> Any:
    for key in at:
        if isinstance(node, list):
            node = node[int(key)] if key.isdecimal() and int(key) < len(node) else None
        else:
            node = node.get(key) if isinstance(node, dict) else None
    return node
