"""The names under which constraints are logged, and keeping a thousand entries out of tables and figures."""

import re
from collections.abc import Iterable

CONSTRAINT = re.compile(r"(.+)/(value|multiplier|violation|met)(\[.+\])?", re.DOTALL)
ALL_MET = "constraints_met"
"""The key in summary.json."""
_MOST_ENTRIES = 10


def without_long_vectors(names: Iterable[str], keep: int = 0) -> list[str]:
    """`names`, with each constraint that has many entries cut down to its first `keep` entries."""
    matches = {name: CONSTRAINT.match(name) for name in names}
    places = {name: (own[1].partition("/")[2], own[3]) for name, own in matches.items() if own and own[3]}
    entries: dict[str, dict[str, int]] = {}
    for constraint, entry in places.values():
        known = entries.setdefault(constraint, {})
        known.setdefault(entry, len(known))
    long = {name: entries[own][at] for name, (own, at) in places.items() if len(entries[own]) > _MOST_ENTRIES}
    return [name for name in matches if long.get(name, -1) < keep]
