"""Which parameters got a gradient on any rank, found out without waiting for an accelerator."""

from collections.abc import Callable, Sequence
from typing import Any

_FIRST_LOOKS = 3
_LOOK_EVERY = 128


class Usage:
    """Exchanges the used-parameter flags between the hosts, so that they need not be read from the device.

    The flags also travel with the gradients, but reading them there makes the host wait for the whole step. So once a
    model is known to leave parameters unused, the hosts exchange them in every step. Until then they do so only now and
    then, since most models use every parameter.
    """

    def __init__(self) -> None:
        self._calls = 0
        self._seen_here = False
        self._seen_anywhere = False

    def on_any_rank(self, used: Sequence[bool], gather: Callable[[Any, str], list[Any]]) -> list[bool] | None:
        """A collective, through `gather`: each flag of `used`, ORed over the ranks. None if this step skips that."""
        self._calls += 1
        self._seen_here |= not all(used)
        if not (self._seen_anywhere or self._calls <= _FIRST_LOOKS or self._calls % _LOOK_EVERY == 0):
            return None
        everyone = gather((self._seen_here, bytes(used)), "the average of the gradients")
        self._seen_anywhere = any(seen for seen, _ in everyone)
        return list(map(any, zip(*(own for _, own in everyone), strict=True)))
