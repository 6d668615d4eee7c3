"""The errors that instep raises itself."""

import difflib
from collections.abc import Iterable, Sequence

OUT_OF_MEMORY = " That is often the kernel's answer to running out of memory: see `dmesg`."
"""The hint appended to a message about a SIGKILL."""
SEE_PLAN = (
    " To see what would fit, run `instep plan` with the same overrides and `--device-memory`, or "
    "`trainer.plan(model, loader)`."
)


class InstepError(Exception):
    """The base of instep's errors. The message explains itself, so the command line prints no traceback."""


class ConfigError(InstepError, ValueError):
    """instep was asked for something that it cannot do. The message names the cause and the fix."""


class HangError(InstepError, RuntimeError):
    """No rank made progress within the time limit."""


class DivergenceError(InstepError, RuntimeError):
    """Replicas that must be equal are not."""


class NonFiniteError(InstepError, RuntimeError):
    """A loss or a gradient is NaN or infinite."""


class RankDiedError(InstepError, RuntimeError):
    """A rank's process, or one of its loader workers, ended without a result or an exception."""


class Interrupted(BaseException):
    """Raised when a stop signal ends an evaluation, which has nothing to save."""


def did_you_mean(word: object, choices: Iterable[str]) -> str:
    """The end of a message about the unknown name `word`: the nearest of `choices`, if one is near."""
    names = {name.lower(): name for name in choices}
    nearest = difflib.get_close_matches(str(word).lower(), names, n=1)
    return f" Did you mean `{names[nearest[0]]}`?" if nearest else ""


def suggest(word: object, choices: Iterable[str]) -> str:
    """`did_you_mean` for `word`, followed by a list of the `choices` if they are few or none of them is near."""
    names = list(dict.fromkeys(choices))
    hint = did_you_mean(word, names)
    if names and (len(names) <= 12 or not hint):
        hint += f" Choose from: {listed(names, quoted=False, most=60)}."
    return hint


def listed(names: Sequence[str], quoted: bool = True, most: int = 6) -> str:
    """The first `most` of `names` for a message, each `quoted` as code, and a count of the others."""
    shown = ", ".join(f"`{name}`" if quoted else name for name in names[:most])
    return shown + f" and {len(names) - most} more" * (len(names) > most)
