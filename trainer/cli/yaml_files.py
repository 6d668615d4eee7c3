"""A YAML file as people save and type it, and the limits on its size."""

import io
import re
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from instep.strategies.errors import ConfigError

MAX_BYTES, MAX_VALUES, MAX_DEPTH = 4 << 20, 100_000, 40
TOO_MUCH = "Keep bulk data in a file of its own, and name that file in the config."

_TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."
_ODD_SPACES = re.compile("[\u00a0\u2000-\u200a\u202f\u3000]")
_PREAMBLE = re.compile(r"(?:[ \t]*(?:(?:#|%|---).*)?\n)*")
_PACKAGE = re.compile(r"#\s*@package[ \t]+(\S+)")


def read(path: Path) -> tuple[Any, str | None]:
    """The plain content of the file `path`, and the package that a comment above that content names."""
    if path.stat().st_size > MAX_BYTES:
        raise ConfigError(f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit for a config. {TOO_MUCH}")
    try:
        text = path.read_text(encoding="utf-8-sig")
        spaced = _ODD_SPACES.sub(" ", text)
        _check_size(spaced, path)
        loaded = OmegaConf.load(io.StringIO(text if spaced == text else _with_values_of(text, spaced)))
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not in UTF-8 ({error.reason}). Save it as UTF-8.") from None
    except yaml.YAMLError as error:
        raise ConfigError(_explained(error, text, path)) from None
    except (OmegaConfBaseException, OSError) as error:
        key = f", `{error.full_key}`" if isinstance(error, OmegaConfBaseException) and error.full_key else ""
        raise ConfigError(f"{path}{key} cannot be read as a config: {str(error).splitlines()[0]}") from None
    preamble = _PREAMBLE.match(spaced + "\n")
    package = preamble and _PACKAGE.search(preamble[0])
    return OmegaConf.to_container(loaded), package[1] if package else None


def _explained(error: yaml.YAMLError, text: str, path: Path) -> str:
    if "maximum nesting depth" in str(error):  # the parser reads ahead, and has a limit of its own
        return f"{path} {_TOO_DEEP}"
    problem = re.sub(r'"<[\w ]+>"', lambda _: f'"{path}"', " ".join(str(error).split()))
    mark = getattr(error, "problem_mark", None)
    line = "" if mark is None else [*text.split("\n"), ""][mark.line]
    fix = "Indent with spaces, not tabs." if "\t" in line else "Remove the code fence." * line.startswith("```")
    return f"A config file is not valid YAML: {problem}. {fix or f'That line is {line[:80]!r}.'}"


def _check_size(text: str, path: Path) -> None:
    """Refuse YAML that is too large or too deep. It reads the parser's events, so aliases are counted unexpanded."""
    values = 0
    opened: list[list[Any]] = []  # each collection's anchor, the values before it, and its deepest level
    anchored: dict[str | None, tuple[int, int]] = {}  # the values and the levels that each anchor stands for
    event: Any
    for event in yaml.parse(io.StringIO(text), getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        depth = len(opened)
        if isinstance(event, yaml.CollectionStartEvent):
            anchored[event.anchor] = (0, MAX_DEPTH + 1)  # until it ends, an alias of it lies inside it
            opened.append([event.anchor, values, depth + 1])
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, depth = opened.pop()
            anchored[anchor] = (values - before, depth - len(opened))
        elif isinstance(event, yaml.AliasEvent | yaml.ScalarEvent):
            count, levels = anchored.get(event.anchor, (1, 0)) if isinstance(event, yaml.AliasEvent) else (1, 0)
            values, depth = values + count, depth + levels
        if opened:
            opened[-1][2] = max(opened[-1][2], depth)
        if depth > MAX_DEPTH or values > MAX_VALUES:
            where = f"{path}, line {event.start_mark.line + 1}: the config"
            if depth > MAX_DEPTH:
                raise ConfigError(f"{where} {_TOO_DEEP}")
            raise ConfigError(f"{where} passes the limit of {MAX_VALUES:,} values, aliases expanded. {TOO_MUCH}")


def _with_values_of(text: str, spaced: str) -> str:
    """`spaced`, with the Unicode spaces of `text` put back inside its values, where they are the user's own text."""
    characters = list(spaced)
    for token in yaml.scan(spaced):
        if isinstance(token, yaml.ScalarToken) and token.start_mark.line == token.end_mark.line:
            span = slice(token.start_mark.index, token.end_mark.index)
            characters[span] = text[span]
    return "".join(characters)
