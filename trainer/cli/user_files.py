"""What the files of a user's config folder mean: dotted keys, and a group's choice that is written as a value."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from instep.folders.starts import flattened
from instep.strategies.errors import ConfigError

from . import overrides, yaml_files

GROUPS = ("model", "data", "optimizer", "scheduler", "constraint", "strategy", "trainer", "callbacks", "logger")
SUFFIXES = (".yaml", ".yml")
_COMMENT = re.compile(r"(?m)(^|\s)#.*")
_UNPARSED = re.compile(r"[\w.]+(:(?!//)| *=).*", re.DOTALL)
_GLOBAL = "_global_"
_DOTTED = re.compile(r"\+{0,2}([A-Za-z_]\w*(?:\.\w+)+)")


@dataclass
class Reading:
    """The user's folders and files that one composition has read."""

    folders: set[Path] = field(default_factory=set)
    contents: dict[Path, dict[str, Any]] = field(default_factory=dict)
    """Each file's keys and values, under the package that it fills."""
    choices: dict[tuple[str, str], Path] = field(default_factory=dict)
    """The file that has made each choice of a group."""

    def load(self, path: Path, group: str) -> tuple[Any, str | None]:
        """The content of the file `path`, which lies in the folder of `group`, and its package."""
        content, package = yaml_files.read(path)
        family = group.partition("/")[0]
        package = package or (_GLOBAL if family == "experiment" else None)
        if not isinstance(content, dict):
            if package == _GLOBAL:
                raise ConfigError(f"{path} holds a list, and must hold keys with values, such as `seed: 1`.")
            return content, package
        if group and package == _GLOBAL:
            self._move_choices(content, path)
            _mend_groups(content, path)
            content = _expanded(content, path)
            content |= {
                key: _expanded(own, path) for key, own in content.items() if key in GROUPS and type(own) is dict
            }
        elif family in GROUPS:
            content = _expanded(content, path)
        placed = {key: own for key, own in content.items() if key != "defaults"}
        for key in reversed([] if package == _GLOBAL or not group else (package or family).split(".")):
            placed = {key: placed}
        self.contents[path] = placed
        return content, package

    def _move_choices(self, content: dict[str, Any], path: Path) -> None:
        """`scheduler: cosine` becomes `override /scheduler: cosine` in the defaults list, wherever it stood."""
        entries = content.get("defaults") or []
        if not isinstance(entries, list):
            raise ConfigError(f"In {path}, `defaults` must be a list. Start each of its lines with `- `.")
        for group in GROUPS:
            names = [f"override /{group}", *(() if (path.parent / group).is_dir() else (group, f"override {group}"))]
            listed = [own for own in entries if isinstance(own, dict) and len(own) == 1 and own.keys() & names]
            chosen = [choice for own in listed for choice in own.values()]
            if _is_choice(content.get(group)) and not self.refers_to(group):
                chosen.append(content.pop(group))
            if not chosen:
                continue
            first, *others = (_normalised(group, choice) for choice in chosen)
            if any(other != first for other in others):
                raise ConfigError(f"{path} chooses the `{group}` twice, as {first} and as {others[-1]}. Keep one.")
            self.choices[group, str(first)] = path
            entries = [own for own in entries if own not in listed] + [{f"override /{group}": first}]
            content["defaults"] = entries
        if content.get("logger") is True:  # as in the Trainer's arguments, it asks for the default
            del content["logger"]

    def files(self) -> list[Path]:
        """All config files in the folders, whether they were read or not."""
        found = (
            own for folder in self.folders for depth in ("", "*/", "*/*/") for own in folder.glob(f"{depth}*.y*ml")
        )
        return [own for own in found if own.is_file() and own.stat().st_size <= yaml_files.MAX_BYTES]

    def _texts(self) -> Iterator[str]:
        return (_COMMENT.sub("", own.read_text("utf-8", "replace")) for own in self.files())

    def refers_to(self, key: str, parts: bool = False) -> bool:
        """Whether any file, in use or not, interpolates the top-level `key`, or with `parts` a key under it."""
        return any(mentions(own, key, parts) for own in self._texts())

    def anchors(self, key: str) -> bool:
        """Whether some file's top-level `key` holds an anchor, and so is there for aliases."""
        return any(re.search(rf"(?m)^{re.escape(key)}:(.*\n[ \t-])*.*&\w", own) for own in self._texts())

    def place_of(self, key: str) -> str:
        """The dotted `key` for a message, with the last file that has set it, if one did."""
        for path, content in reversed(self.contents.items()):
            if any(f"{own}.".startswith(f"{key}.") for own in flattened(content)):
                return f"`{key}` in {path}"
        return f"`{key}`"


def mentions(text: str, key: str, parts: bool = False) -> bool:
    """Whether an interpolation in `text` names the top-level `key`, or with `parts` a key under it."""
    end = r"(?!\w)" if parts else r"\s*[,}]"
    return re.search(rf"\$\{{(?:[^{{}}]{{0,200}}[\s:,'\"])?\.*{re.escape(key)}{end}", text) is not None


def _mend_groups(content: dict[str, Any], path: Path) -> None:
    for group in GROUPS:
        value = content.get(group)
        if isinstance(value, str) and _UNPARSED.fullmatch(value):
            raise ConfigError(
                f"In {path}, `{group}` is the text {value!r}. Write `key: value`, with a colon and a space."
            )
        if (
            isinstance(value, list) and value and group in ("callbacks", "logger")
        ):  # they go by name, and may be given as a list
            content[group] = {f"item{number}": own for number, own in enumerate(value)}


def _is_choice(value: Any) -> bool:
    names = value if isinstance(value, list) and value else [value]
    return all(isinstance(own, str) and re.fullmatch(r"[\w/.-]+", own) for own in names)


def _normalised(group: str, choice: Any) -> Any:
    if not isinstance(choice, str) or not _is_choice(choice):
        return choice
    name = overrides.normalise(f"{group}={choice}").partition("=")[2]
    return None if name == "null" else name


def _expanded(node: dict[Any, Any], path: Path) -> dict[Any, Any]:
    """`a.b: 1` becomes `a: {b: 1}`. A key above a `_target_` is a name, such as a callback's, and may have dots."""
    result: dict[Any, Any] = {}
    for key, value in node.items():
        dotted = _DOTTED.fullmatch(str(key))
        is_name = isinstance(value, dict) and "_target_" in value and str(key).partition(".")[0] not in GROUPS
        first, *rest = dotted[1].split(".") if dotted and not is_name else [key]
        for part in reversed(rest):
            value = {part: value}
        _merge(result, {first: value}, path, "")
    return result


def _merge(into: dict[Any, Any], added: dict[Any, Any], path: Path, prefix: str) -> None:
    for key, value in added.items():
        if isinstance(into.get(key), dict) and isinstance(value, dict):
            _merge(into[key], value, path, f"{prefix}{key}.")
        elif into.setdefault(key, value) is not value and into[key] != value:
            raise ConfigError(f"{path} sets `{prefix}{key}` twice, to {into[key]!r} and to {value!r}. Keep one.")
