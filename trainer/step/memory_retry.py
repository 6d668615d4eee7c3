"""`micro_batch_size="auto"`: when a rank runs out of memory, all ranks run the batch again in smaller micro-batches."""

import gc
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

import torch

from instep.strategies.distributed.host_channel import Message

from .statistics.calls import OUT_OF_MEMORY
from .statistics.collectives import RankOutOfMemory
from .window import Window

_ONE_ATTEMPT = (nullcontext(),)
_SIGNS = ("can't allocate memory", "out of memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED")  # last two: CUDA libraries'


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` says that the host or a device has run out of memory."""
    allocator = isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)
    return allocator or isinstance(error, torch.OutOfMemoryError | MemoryError)


class MemoryRetry:
    """Wraps the passes of one batch, and has them repeated until they fit.

        for attempt in retry.attempts(number):
            with attempt:
                ...  # the batch's passes

    Args:
        window: The window that the batch belongs to.
        replay: Given a count, starts the window again and repeats that many of its batches, whose gradients are lost.
    """

    def __init__(self, window: Window, replay: Callable[[int], None]) -> None:
        self.window = window
        self.replay = replay
        self._failed = False

    def attempts(self, number: int) -> Iterable[AbstractContextManager[None]]:
        """A context for each try of the window's batch `number`. With a fixed micro-batch size there is just one."""
        return self._until_it_fits(number) if self.window.batcher.automatic else _ONE_ATTEMPT

    def _until_it_fits(self, number: int) -> Iterator[AbstractContextManager[None]]:
        window = self.window
        snapshot = window.writes.snapshot()
        yield self._attempt()
        while self._failed:
            snapshot.restore()
            window.discard()
            window.world.resynchronise()
            gc.collect()
            warnings.warn(f"Out of memory: going on with micro-batches of {window.batcher.size}.", stacklevel=1)
            with self._attempt():
                self.replay(number)
            if not self._failed:
                yield self._attempt()

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        self._failed = False
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                with suppress(RankOutOfMemory):
                    self.window.collectives.round(Message(OUT_OF_MEMORY))  # tells the other ranks
            elif not isinstance(error, RankOutOfMemory):
                raise
            self.window.batcher.halve(self.window.shares, error)
            traceback.clear_frames(error.__traceback__)  # they hold the failed pass's activations
            self._failed = True
