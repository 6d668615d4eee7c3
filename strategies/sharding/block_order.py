"""Checks that all ranks run the same FSDP blocks in the same order. Otherwise the wrong gathers would pair up."""

import traceback
from collections.abc import Mapping

from instep.strategies.distributed.host_channel import Message
from instep.strategies.distributed.world import World
from instep.strategies.errors import ConfigError
from instep.strategies.own_code import at_own_line

_TAG = "an FSDP block"
_END = "the end of the step"


class BlockOrder:
    """The ranks of `world` compare each block on the host, until a step has shown what to expect.

    After that, a rank that reaches the expected block sends nothing. One that deviates waits, to see whether all the
    others deviate too.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._latest: dict[str, list[str]] = {}
        self._unsteady: set[str] = set()
        self._expected: list[str] | None = None
        self._seen: list[str] = []

    def begin(self, step: str) -> None:
        """Start tracking a pass of the method `step`."""
        self._expected, self._seen = None if step in self._unsteady else self._latest.get(step), []

    def reach(self, name: str) -> None:
        """A collective: raise unless every rank is at the block `name`."""
        expected = None if self._expected is None else self._expected[len(self._seen)]
        self._seen.append(name)
        if name == expected:
            return self._world.advance()
        self._expected = None
        if expected is not None and (ahead := self._world.rendezvous(_TAG)):
            raise self._error({self._world.rank: name, ahead[0]: expected})
        places = self._world.exchange(Message(_TAG, name))
        if len({(place.tag, place.subject) for place in places}) > 1:
            raise self._error({rank: own.subject or own.tag for rank, own in enumerate(places)})
        return None

    def end(self, step: str) -> None:
        """A collective: check that every rank has ended its pass of `step`, and remember the order of its blocks."""
        self.reach(_END)
        is_steady = self._latest.get(step, self._seen) == self._seen
        (self._unsteady.discard if is_steady else self._unsteady.add)(step)
        self._latest[step] = self._seen
        self.leave()

    def leave(self) -> None:
        """Clear the expected order, since no pass is running."""
        self._expected, self._seen = None, []

    def _error(self, places: Mapping[int, str]) -> ConfigError:
        where = ", ".join(f"rank {rank} reached `{places[rank]}`" for rank in sorted(places))
        line = at_own_line(traceback.walk_stack(None))
        return ConfigError(
            f"Under FSDP every rank must run the same blocks in the same order, but {where}. "
            + f"Rank {self._world.rank} is in your code{line}. " * bool(line)
            + "A step that skips a block or returns None early on some ranks does this, and so does a forward on "
            "one rank alone. Run it on every rank or inside `trainer.whole_model()`, leave such modules out of "
            "`FSDP(blocks=[...])` (strategy.blocks on the command line), or use strategy=ddp."
        )
