"""The registry of a run's state, and its layout in a checkpoint."""

from dataclasses import fields

import pytest
import torch
from kit import RELEASED, Regression, loader, trainer
from lightning.pytorch import Callback

import instep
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
    assert set(schema.ENTRIES) - set(state) == {
        "loss_scale",
        "hook_seeds",
        "run",
        "settings",
        "bookmark",
        "exact_noise",
    }
    assert packed["instep"]["progress"].pop("val_steps") == 0
    assert packed["instep"]["progress"].pop("loaders_built") == {}
    assert (state["progress"].step, state["progress"].save_point) == (10, SavePoint.AFTER_BATCH)
    del checkpoint["instep"]["version"], checkpoint["instep"]["types"]
    assert repr(sorted(packed["instep"].items())) == repr(sorted(checkpoint["instep"].items()))
    assert packed["loops"] == checkpoint["loops"]


@pytest.mark.parametrize(
    ("point", "text"),
    list(zip([None, *SavePoint], ["", "after batch", "after validation", "after epoch"], strict=True)),
)
def test_every_field_of_the_progress_is_saved(point, text):
    values = {own.name: number for number, own in enumerate(fields(Progress), 2)}
    progress = Progress(**values | {"save_point": point, "loaders_built": {"train": (2, 8)}})
    checkpoint = schema.pack({"progress": progress}, progress, None)
    assert checkpoint["instep"]["progress"]["pending"] == text
    assert schema.unpack(checkpoint, None)["progress"] == progress


def test_the_state_of_callbacks_defined_in_a_function_comes_back_to_each():
    class Counting(Callback):
        def __init__(self, step):
            self.step, self.layer = step, torch.nn.Linear(1, 1)
            self.layer.bias.data.zero_()

        def on_train_epoch_end(self, *_):
            self.layer.bias.data += self.step

        def state_dict(self):
            return self.layer.state_dict()

        def load_state_dict(self, state):
            self.layer.load_state_dict(state)

    own = trainer(2, max_epochs=2)
    own.callbacks += [Counting(1), Counting(10)]
    own.fit(Regression(), loader())
    assert [callback.layer.bias.item() for callback in own.callbacks] == [2, 20]


@pytest.mark.parametrize("key", ["state_dict", "optimizer_states", "lr_schedulers"])
def test_a_part_that_a_resume_needs_is_never_passed_over(key):
    class Removing(Regression):
        def on_load_checkpoint(self, checkpoint):
            del checkpoint[key]

    trainer(enable_checkpointing=True).fit(Regression(), loader())
    with pytest.raises(instep.ConfigError, match=f"has no `{key}`, or an `on_load_checkpoint` hook removed it"):
        trainer(max_epochs=2).fit(Removing(), loader(), ckpt_path="last")
