"""Chooses the RNG key for each point of a run: from the run's seed, or from a seed that a hook has set."""

import random
import threading
import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from instep.strategies.distributed.world import World

from . import rng
from .rng import Key, PerGenerator

_TORCH, _NUMPY, _PYTHON = range(3)
_UNUSED = 624  # a Mersenne twister's position after it has been seeded

_running: list[int] = []
"""The thread of each run in this process."""


class HookSeed(NamedTuple):
    """A `seed` that a hook set after `position` batches, either during a batch (`in_batch`) or between two."""

    seed: int
    position: int
    in_batch: bool


def draw_seed() -> int:
    """Draw a seed from torch's generator, so that calls differ but a script with `torch.manual_seed` repeats."""
    return int(torch.randint(1 << 31, (), device="cpu"))


class Seeder:
    """Seeds the generators of the host and of `devices`.

    Once a hook has seeded a generator, its keys come from that seed and from the batches since. So the same seed gives
    the same draws wherever the run stands, and a pass can still be repeated. A seed from an evaluation's hook lasts
    until that evaluation ends.

    Args:
        seed: Decides the data order, the augmentation and the noise.
        setup_seed: For the hooks that build data sets. It is kept from call to call, so that they split alike.
        devices: This rank's devices.
    """

    def __init__(self, seed: int, setup_seed: int, devices: Sequence[torch.device]) -> None:
        self.seed = seed
        self.setup_seed = setup_seed
        self.devices = devices
        self.after_setup: dict[str, Any] | None = None
        """The host's RNG state after `setup`, if `setup` started from the caller's RNG state."""
        self.origin = 0
        """How many batches were done before batch 0 of the current pass."""
        self._batch, self._in_batch = 0, False
        self._hook_seeds: dict[int, HookSeed] = {}
        self._of_training = self._hook_seeds
        self._of_epoch: dict[int, tuple[int, int]] = {}
        """The hook seeds that decide this epoch's data: each generator's seed, and the batches since it was set."""

    def key(self, usual: Key, batch: int | None = None, *place: int | str) -> Key:
        """The key of a point of the run.

        Args:
            usual: The rest of the key, after the run's seed. Its first item says what the draws are for.
            batch: The index of the batch that they are for. By default the current one.
            place: Tells these draws from others for the same batch, as the rank does.
        """
        if not self._hook_seeds:
            return self.seed, *usual
        position = self.origin + (self._batch if batch is None else batch)
        since = {index: (own.seed, position - own.position) for index, own in self._hook_seeds.items()}
        return _mixed((self.seed, *usual), since, usual[0], *place)

    def reseed(self, usual: Key, batch: int | None = None, *place: int | str) -> None:
        """Seed all generators from `key(usual, batch, *place)`."""
        rng.seed_all(self.key(usual, batch, *place), self.devices)

    def pass_key(self, usual: Key, batch: int, *place: int) -> Key:
        """The key of a forward pass of `batch`, with the prefix `usual`. `place` ends with the micro-batch's position.

        The first pass after a hook's seed gets that very seed, as in plain torch. Unless the hook runs for each batch,
        that is so for the first share alone, so that the shares' noise stays independent.
        """
        if not self._hook_seeds:
            return self.seed, *usual, batch, *place
        keys = list(self.key((*usual, batch, *place), batch, *place)[0].keys)
        for index, own in self._hook_seeds.items():
            if own.position == self.origin + batch and not any(place[-1:] if own.in_batch else place):
                keys[index] = own.seed
        return (PerGenerator(tuple(keys)),)

    def data_key(self, usual: Key, epoch: int, goes_on: bool, world: World) -> Key:
        """A collective: the key of a pass over a loader. Only the seeds that rank 0's hooks have set count.

        Args:
            usual: The loader's own key: the run's seed, the stage and its number.
            epoch: The epoch of the pass.
            goes_on: Whether the pass began in an earlier run.
            world: The ranks.
        """
        since = {i: (own.seed, self.origin + self._batch - own.position) for i, own in self._hook_seeds.items()}
        since = self._of_epoch if goes_on else world.broadcast(since, tag="the start of a pass over the data")
        if self._hook_seeds is self._of_training:
            self._of_epoch = since
        return _mixed((*usual, epoch), since, *usual[1:]) if since else (*usual, epoch)

    def begin_pass(self, origin: int | None = None, done: int = 0) -> None:
        """Start a pass over a loader at batch `done`. `origin` counts the batches before it: by default all so far."""
        self.origin = self.origin + self._batch if origin is None else origin
        self._batch, self._in_batch = done, False

    def begin_batch(self, index: int) -> None:
        """Note that the hooks before the batch `index` are about to run."""
        self._batch, self._in_batch = index, True

    def end_batch(self, index: int) -> None:
        """Note that the forward passes of the batch `index` are done."""
        self._batch, self._in_batch = index + 1, False

    @contextmanager
    def evaluation(self, stage: str, step: int) -> Iterator[None]:
        """The context of the evaluation `stage` after `step` updates. It has its own seeds and count of batches."""
        before = self._hook_seeds, self.origin, self._batch, self._in_batch
        self._hook_seeds = {
            index: HookSeed(zlib.crc32(repr((own.seed, stage, step)).encode()), -1, False)
            for index, own in self._hook_seeds.items()
        }
        self.origin, self._batch, self._in_batch = 0, 0, False
        try:
            yield
        finally:
            self._hook_seeds, self.origin, self._batch, self._in_batch = before

    def note_seeding(self, torch_seed: int, all_generators: bool) -> None:
        """Record any seed that a hook has just set. `torch_seed` is `torch.initial_seed()` from before the hook.

        numpy and `random` are slow to ask, so they are asked only if torch was seeded, or with `all_generators`.
        """
        now, ours = torch.initial_seed(), rng.latest_seeds()
        found = {} if now in (torch_seed, ours[_TORCH]) else {_TORCH: now}
        if not (found or all_generators) or len(set(_running)) > 1:
            return
        # A seed that we have only passed on for a hook counts as the hook's, if nothing has been drawn from it.
        ours = tuple(
            -1 if i in self._hook_seeds and self._hook_seeds[i].seed == own else own for i, own in enumerate(ours)
        )
        _, words, position, *_ = np.random.get_state()
        if position == _UNUSED and int(words[0]) != ours[_NUMPY] and _starts_with_seed(words):  # type: ignore[comparison-overlap]
            found[_NUMPY] = int(words[0])
        state = random.getstate()[1]
        if (state[0], state[-1]) == (1 << 31, _UNUSED) and state != random.Random(ours[_PYTHON]).getstate()[1]:
            found[_PYTHON] = next(
                (own for own in found.values() if random.Random(own).getstate()[1] == state), state[1]
            )
        for index, seed in found.items():
            self._hook_seeds[index] = HookSeed(seed, self.origin + self._batch, self._in_batch)

    def state(self) -> dict[str, Any]:
        """The seeds that training's hooks have set, as a checkpoint holds them."""
        return {"hooks": {index: tuple(own) for index, own in self._of_training.items()}, "epoch": dict(self._of_epoch)}

    def load_state(self, state: dict[str, Any]) -> None:
        """Restore the hooks' seeds from a saved `state`."""
        self._of_training.clear()
        self._of_training.update({index: HookSeed(*own) for index, own in state["hooks"].items()})
        self._of_epoch = dict(state["epoch"])


def _starts_with_seed(words: Any) -> bool:
    """Whether a Mersenne twister's `words` are as its seeding left them, with the seed first."""
    first = int(words[0])
    return int(words[1]) == (1812433253 * (first ^ first >> 30) + 1) % (1 << 32)


def _mixed(usual: Key, since: dict[int, tuple[int, int]], *place: Any) -> Key:
    return (PerGenerator(tuple((*since[index], *place) if index in since else usual for index in range(3))),)


@contextmanager
def sole_user() -> Iterator[None]:
    """A context for a run, which warns if another thread has one too, since they share the global generators."""
    _running.append(threading.get_ident())
    try:
        if len(set(_running)) > 1:
            warnings.warn(
                "Runs in several threads share the global random generators, so shuffling, augmentation and dropout "
                "will not repeat, and will differ from those of each run alone. Give each its own process, with "
                "strategy='ddp' and devices=1.",
                stacklevel=1,
            )
        yield
    finally:
        _running.remove(threading.get_ident())
