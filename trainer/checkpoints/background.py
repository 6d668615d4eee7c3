"""A save that goes on in threads, while the ranks train. No collective is made until `finish`."""

import threading
from collections.abc import Callable

from instep.strategies.distributed.world import World
from instep.strategies.errors import ConfigError

_TAG = "the end of a save"
_SECONDS_AFTER_AN_ERROR = 60.0


class _OthersFailed(Exception):
    """Another rank could not write its part."""


class Saving:
    """A background save of `path`. It starts this rank's `work`. `is_done` tells whether rank 0 has committed it."""

    def __init__(self, path: str, work: Callable[[], object], is_done: Callable[[], bool] = lambda: True) -> None:
        self._path, self._is_done = path, is_done
        self._error: BaseException | None = None
        self._threads: list[threading.Thread] = []
        self._settled = threading.Event()
        self._failed = False
        self.then(work)

    def then(self, work: Callable[[], object]) -> None:
        """Queue `work` in a thread, after all earlier work. It is skipped if any of that failed."""

        def run(before: list[threading.Thread]) -> None:
            for thread in before:
                thread.join()
            try:
                if self._error is None:
                    work()
            except BaseException as error:
                self._error = error

        self._threads.append(threading.Thread(target=run, args=[self._threads[-1:]], name="instep-save", daemon=True))
        self._threads[-1].start()

    def others_have_written(self, seconds: float) -> bool:
        """Wait up to `seconds` for `finish` to find that every rank has written its part. Raises if one failed."""
        if self._settled.wait(seconds) and self._failed:
            raise _OthersFailed
        return self._settled.is_set()

    def finish(self, world: World) -> None:
        """A collective of `world`: wait for all queued work. If any rank has failed, all raise."""
        self._threads[0].join()
        problems = world.gather(self._problem(), _TAG)
        self._failed = any(problems)
        self._settled.set()
        self._threads[-1].join()
        problems = problems if self._failed else world.gather(self._problem(), _TAG)
        for rank, problem in enumerate(problems):
            if problem and rank == world.rank and isinstance(self._error, OSError | ConfigError):
                raise self._error
            if problem:
                raise OSError(f"Rank {rank} could not save {self._path}: {problem}") from self._error

    def _problem(self) -> str | None:
        return None if self._error is None else str(self._error) or type(self._error).__name__

    def wait_alone(self) -> None:
        """Wait a limited time for the save, with no collective. For a run that has failed and is about to end."""
        self._threads[-1].join(_SECONDS_AFTER_AN_ERROR)
        for _ in range(int(10 * _SECONDS_AFTER_AN_ERROR)):
            if self._error is not None or self._threads[-1].is_alive() or self._is_done():
                break
            self._settled.wait(0.1)
