"""The registry of a run's state, and its layout in a checkpoint."""

from dataclasses import fields

import pytest
import torch
from kit import RELEASED, Regression, loader, trainer
from lightning.pytorch import Callback

from instep.checkpoints import files, schema
from instep.checkpoints.registry import Kind, StateRegistry
from instep.core.progress import Progress, SavePoint
from instep.strategies.distributed.world import World


def test_parts_are_saved_by_kind_and_loaded_in_the_order_of_the_kinds():
    registry, loaded = StateRegistry(World()), []
    for name, kind in {"a": Kind.TRAINING, "b": Kind.WEIGHTS, "c": Kind.TRAINING, "d": Kind.RESULTS}.items():
        registry.add(name, kind, name.upper, loaded.append, per_share=name == "c")
    state = registry.save(Kind.TRAINING, Kind.WEIGHTS)
    registry.load(state, Kind.WEIGHTS, Kind.RESULTS, Kind.TRAINING)
    assert loaded == ["B", "A", ["C"]]


def test_a_released_checkpoint_unpacks_and_packs_to_itself():
    checkpoint = files.read(RELEASED / "mid-epoch.ckpt")
    state = schema.unpack(checkpoint, None)
    packed = schema.pack(state, state["progress"], None)
    assert set(schema.ENTRIES) - set(state) == {"loss_scale"}
    assert (state["progress"].step, state["progress"].save_point) == (10, SavePoint.AFTER_BATCH)
    del checkpoint["instep"]["version"], checkpoint["instep"]["types"]
    assert repr(sorted(packed["instep"].items())) == repr(sorted(checkpoint["instep"].items()))
    assert packed["loops"] == checkpoint["loops"]


@pytest.mark.parametrize(
    ("point", "text"),
    list(zip([None, *SavePoint], ["", "after batch", "after validation", "after epoch"], strict=True)),
)
def test_every_field_of_the_progress_is_saved(point, text):
    values = {own.name: number for number, own in enumerate(fields(Progress), 2) if own.name != "stream_state"}
    progress = Progress(**values | {"save_point": point})
    checkpoint = schema.pack({"progress": progress}, progress, None)
    assert checkpoint["instep"]["progress"]["pending"] == text
    assert schema.unpack(checkpoint, None)["progress"] == progress


def test_callbacks_that_share_a_key_each_get_their_own_state_back():
    class Counting(Callback):
        def __init__(self, step):
            self.step, self.counter = step, torch.nn.Buffer(torch.zeros(()))

        def on_train_epoch_end(self, *_):
            self.counter += self.step

        def state_dict(self):
            return {"counter": self.counter.item()}

        def load_state_dict(self, state):
            self.counter.fill_(state["counter"])

    for epochs in (1, 2):
        own = trainer(2, max_epochs=epochs, enable_checkpointing=True)
        own.callbacks[:0] = counting = [Counting(1), Counting(10)]
        own.fit(Regression(), loader(), ckpt_path="last")
    assert [callback.counter for callback in counting] == [2, 20]
