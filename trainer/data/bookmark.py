"""The position in the training data, and what a resume needs to check that it has found that position again.

A bookmark is a dict of plain values, and is part of a checkpoint.

    For all data          carried      see `carried.py`
    For map-style data    sizes        the length of each data set
                          order        a checksum of the epoch's first indices, through any `Subset`
    For a stream          epoch        \\ a batch that has been read: the one that is due next,
                          index        / or else the last of its pass
                          batch        its `fingerprint`
                          state        the stream's `state_dict` before that batch
                          first_state  and before its pass
                          exhausted    whether the stream had nothing after it
                          attributes   the stream's attributes that are numbers
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Bookmark = dict[str, Any]


@dataclass
class Place:
    """The position in the training data after the latest update."""

    stream: Any = None
    """The `state_dict` of a stream that has one."""
    bookmark: Callable[[], Bookmark] | None = None
    """Builds the bookmark. It is called only for a checkpoint, so that a step pays for no checksum."""

    def state(self) -> Bookmark | None:
        """The bookmark, if there is one."""
        return None if self.bookmark is None else self.bookmark()

    def load_state(self, saved: Bookmark | None) -> None:
        """Take over a `saved` bookmark."""
        self.bookmark = None if saved is None else saved.copy
