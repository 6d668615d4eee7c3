"""The registry of a run's stateful parts, used for checkpoints, a second fit, and syncing back to the caller."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch

from instep.strategies import tree
from instep.strategies.distributed.world import World

State = dict[str, Any]
"""The states of some parts, by part name."""

_TAG = "the saving of the state"


class Kind(Enum):
    """Parts of one kind are needed for the same uses, and are restored at the same point of the set-up."""

    IDENTITY = auto()
    """The run's id. It is in every checkpoint, and the caller reads it before any rank starts."""
    POSITION = auto()
    """The seed and the counters. Restored first, since `setup` hooks may read them."""
    WEIGHTS = auto()
    """Restored after `setup`, and before the strategy places the model."""
    DATAMODULE = auto()
    CALLBACKS = auto()
    TRAINING = auto()
    """The optimisers, and all else that exists only during a fit. Restored last."""
    LOG_FILES = auto()
    """The number of rows in each `metrics.csv`."""
    RESULTS = auto()
    """What the Trainer shows after a run, such as its history. No checkpoint holds it."""


WEIGHTS_ONLY = (Kind.IDENTITY, Kind.WEIGHTS, Kind.DATAMODULE)
END_OF_FIT = (Kind.POSITION, Kind.TRAINING, Kind.LOG_FILES)
"""What a Trainer keeps after a fit, beside the objects themselves: for a second fit, or a later checkpoint."""
CHECKPOINT = (*END_OF_FIT, *WEIGHTS_ONLY, Kind.CALLBACKS)


@dataclass(frozen=True)
class _Part:
    """One entry of the registry. See `StateRegistry.add`."""

    kind: Kind
    save: Callable[[], Any]
    load: Callable[[Any], object]
    per_share: bool


class StateRegistry:
    """Saves and loads parts by kind. `runtime/state.py` adds them, and `schema.py` gives each its place in a file."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._parts: dict[str, _Part] = {}

    def add(
        self, name: str, kind: Kind, save: Callable[[], Any], load: Callable[[Any], object], per_share: bool = False
    ) -> None:
        """Register a part. Within a kind, parts are saved and loaded in the order in which they were added.

        Args:
            name: Its key in a `State`.
            kind: Decides when it is saved and restored.
            save: Returns its state. It is called on every rank, so it may be a collective.
            load: Takes that state.
            per_share: Whether it differs between ranks. `load` then gets a list, with each share's state.
        """
        self._parts[name] = _Part(kind, save, load, per_share)

    def save(self, *kinds: Kind, everywhere: bool = True) -> State:
        """A collective: the state of the parts of these `kinds`. Without `everywhere`, only rank 0 gets all shares."""
        state = {name: part.save() for name, part in self._parts.items() if part.kind in kinds}
        if own := {name: value for name, value in state.items() if self._parts[name].per_share}:
            world, own = self._world, tree.to_device(own, torch.device("cpu"))
            if everywhere:
                shares = world.gather_shares(own, _TAG)
            else:
                shares = world.gather_to_first(own, _TAG)[:: world.mesh.ranks_per_share]
            state |= {name: [share[name] for share in shares] for name in own}
        return state

    def load(self, state: Mapping[str, Any], *kinds: Kind) -> None:
        """Load the parts of these `kinds`, one kind after another. A part that `state` lacks is left as it is."""
        for kind in kinds:
            for name, part in self._parts.items():
                if part.kind is kind and name in state:
                    part.load(state[name])


@dataclass
class Resume:
    """The `state` that a fit goes on from, held until its first epoch has begun. It is empty for a new run."""

    registry: StateRegistry
    state: State = field(default_factory=dict)
    source: str = ""
    """Where it came from, for the user."""

    def restore(self) -> None:
        """Load the training state and the log positions. The optimisers must exist by now."""
        self.registry.load(self.state, Kind.TRAINING, Kind.LOG_FILES)

    def restore_again(self) -> None:
        """Load it again, with the callbacks' state: a mid-epoch resume reruns `on_train_epoch_start`.

        That hook may have overwritten what was restored.
        """
        self.registry.load(self.state, Kind.TRAINING, Kind.LOG_FILES, Kind.CALLBACKS)

    def release(self) -> None:
        """Free the state's memory. Later calls do nothing."""
        self.state = {}
