"""In a rank: gives each imported module the settings that it has in the caller, by comparing their surveys."""

import sys
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from instep.strategies import torch_compat
from instep.strategies.own_code import holds_own, is_own_module

from .authorship import set_by_rank
from .carry import Unsendable, Variable
from .paths import ABSENT, assign, find, is_set_by_script, warn_unsent
from .survey import (
    GROUP,
    NAMED,
    OTHER,
    PLAIN,
    Mark,
    PackedSurveys,
    Path,
    has_surveyed_entries,
    mark_at,
    pristine,
    value_of,
)


class Follower(MetaPathFinder):
    """In a rank: an import hook that updates each module to match the caller's survey, now or once it is imported.

    Args:
        data: `Surveys.data`.
        mentioned: `Surveys.mentioned`.
        installed: The variables that `install` has set, which are left alone.
    """

    def __init__(self, data: PackedSurveys, mentioned: frozenset[str], installed: Sequence[Variable]) -> None:
        self.installed = {(own.module, own.path) for own in installed if not isinstance(own.value, Unsendable)}
        self.data = data
        self.waiting = {
            name: place for name, place in data.places().items() if place[0] != pristine.places.get(name, (None,))[0]
        }
        self.mentioned = mentioned
        self.imported = [name for name in self.waiting if name in sys.modules]
        self.depth = threading.local()
        sys.meta_path.insert(0, self)
        self.follow()

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self.waiting:
            return None
        others = (finder.find_spec(name, path, target) for finder in list(sys.meta_path) if finder is not self)
        spec = next(filter(None, others), None)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Watched(spec.loader, self)  # type: ignore[assignment]
        return spec

    def follow(self) -> None:
        """Update the modules that have been imported since the last call."""
        while self.imported:
            name = self.imported.pop(0)
            if name in self.waiting and (marks := pristine.marks_of(name)) is not None:
                module, theirs = sys.modules[name], self.data.marks_at(self.waiting.pop(name))
                values = {
                    path: self._value_for(module, path, mark)
                    for path, mark in theirs.items()
                    if _differ(marks.get(path, ()), mark) and self._is_left_to_do(module, path, mark)
                }
                for path, value in values.items():  # only now, since one may take a name that leads to another
                    if value is not ABSENT:
                        assign(module, path, value, in_place=True)

    def _is_left_to_do(self, module: ModuleType, path: Path, mark: Mark) -> bool:
        """Whether the value at `path` differs from the caller's `mark`, and nothing else will see to that."""
        name, is_users = module.__name__, is_own_module(module.__name__)
        if any((name, path[:length]) in self.installed for length in range(1, len(path) + 1)):
            return False
        if not all(_is_imported(step[0]) for step in path if isinstance(step, tuple)):
            return False
        try:
            fresh, is_entry = find(module, path), isinstance(path[-1], tuple)
        except AttributeError:
            return False  # a key that is not found under its name, such as the class of None
        is_alias = mark[0] == NAMED and _is_imported(mark)  # such as `np.trapz = np.trapezoid`
        if fresh is ABSENT and not is_entry and mark[0] in (NAMED, OTHER) and not is_alias:
            return False  # a name that its package fills in on first use
        if isinstance(fresh, dict) and mark[:2] == (GROUP, "dict") and has_surveyed_entries(path):
            return False  # its entries come one by one, and join those that it has
        if not is_users and any(map(holds_own, list(fresh) if type(fresh) in (list, set) else [fresh])):
            return False  # `install` has set it
        if torch_compat.is_our_hook(fresh):
            return False  # such as the rank's way to show warnings, which the module has kept in order to wrap it
        if mark[0] != OTHER and (is_entry or mark[0] == GROUP) and not _is_imported(mark):
            return False  # if this rank ever imports that module, it will register itself
        now = () if fresh is ABSENT else mark_at(path, fresh)
        if mark[0] == GROUP and mark[1] != "dict" and not is_users and Counter(mark) == Counter(now):
            return False  # made from a set, whose order is each process's own
        return repr(now) != repr(mark)

    def _value_for(self, module: ModuleType, path: Path, mark: Mark) -> Any:
        """The value that `mark` stands for, or `ABSENT` if it is no setting. One that can't be rebuilt warns."""
        name, last, is_entry = module.__name__, str(path[-1]), isinstance(path[-1], tuple)
        if mark[0] == OTHER:
            is_public = (is_own_module(name) or not last.startswith("_")) and "cache" not in last.lower()
            is_lost = is_public and not is_entry and type(find(module, path)).__name__ != mark[1]
            if is_lost and self._is_setting(module, path, mark):
                warn_unsent(name, path, mark[1])
        elif self._is_setting(module, path, mark):
            with suppress(ImportError, AttributeError):  # a function that is not found under its name
                if repr(mark_at(path, value := value_of(mark))) == repr(mark):  # or a patch has taken that name
                    return value
        return ABSENT

    def _is_setting(self, module: ModuleType, path: Path, mark: Mark) -> bool:
        is_registered = isinstance(path[-1], tuple) and mark[0] == NAMED
        is_scripts = is_registered or is_set_by_script(
            module, path, self.mentioned, is_group=mark[0] == GROUP, is_record=mark[:2] == (GROUP, "dict")
        )
        return is_scripts and path[0] not in set_by_rank(module)


def _differ(ours: Mark, theirs: Mark) -> bool:
    return ours != theirs or (theirs[0] != OTHER and repr(ours) != repr(theirs))  # 1 equals True


def _is_imported(mark: Mark) -> bool:
    return all(map(_is_imported, mark[2:])) if mark[0] == GROUP else mark[0] == PLAIN or mark[1] in sys.modules


class _Watched:
    """Wraps a module's `loader`, and tells `follower` when the outermost import has ended.

    Until then, other modules may still add to this one's registries, and would find their entries taken.
    """

    def __init__(self, loader: Any, follower: Follower) -> None:
        self._loader, self._follower = loader, follower

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        depth, name = self._follower.depth, module.__spec__.name
        module.__spec__.loader = module.__loader__ = self._loader
        depth.count = getattr(depth, "count", 0) + 1
        try:
            self._loader.exec_module(module)
            self._follower.imported.append(name)
        finally:
            depth.count -= 1
        if not depth.count:
            self._follower.follow()
