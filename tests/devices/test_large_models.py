"""Empty models, meshes, offloading and saves in the background, on devices."""

import copy
import os
import threading

import pytest
from device_kit import KIND, REAL, devices_for, distinct, trainer
from kit import assert_same, note, notes, plain
from large_kit import PLAN, Pretrained, Tiny, empty, pretrained, texts
from lightning.pytorch.callbacks import StochasticWeightAveraging

from instep.checkpoints import sharded
from instep.strategies import FSDP

pytestmark = pytest.mark.gpu


class Watched(Pretrained):
    def on_fit_start(self):
        write = sharded.Save.write_part
        sharded.Save.write_part = lambda save: (note("copied", [own.is_cpu for own in save._pieces]), write(save))

    def on_train_epoch_end(self):
        note("shards", self.net.embedding.weight.device.type)
        with self.trainer.whole_model():
            note("loss", self.loss(texts(4).dataset.to(self.device)).item())

    def on_train_end(self):
        note("threads", [own.name for own in threading.enumerate() if own.name == "instep-save"])


@pytest.mark.parametrize("option", ["plain", "cpu_offload", "tensor_parallel"])
def test_an_empty_model_trains_saves_in_the_background_and_resumes(option):
    ranks = len(devices := distinct())
    options = {"cpu_offload": {"cpu_offload": True}, "tensor_parallel": {"tensor_parallel": ranks, "tensor_plan": PLAN}}
    same = {"devices": devices, "gradient_clip_val": 0.3, "enable_checkpointing": True}
    model, whole = pretrained(Watched)
    trainer(FSDP(["Block"], **options.get(option, {})), **same).fit(model, texts())
    assert set(notes("shards")) == {"cpu" if option == "cpu_offload" else KIND}
    assert notes("loss") == pytest.approx([model.loss(texts(4).dataset).item()] * ranks)
    assert all(map(all, notes("copied")))
    assert notes("threads") == [[]] * ranks
    assert os.path.isdir("checkpoints/last.ckpt")
    again = trainer(FSDP(["Block"], **options.get(option, {})), max_epochs=2, **same)
    again.fit(model := empty(Pretrained), texts(), ckpt_path="last")
    assert_same(model, plain(whole, texts(), epochs=2, clip=0.3))


def test_bf16_gathers_and_weight_averaging():
    def fitted(strategy):
        options = {"precision": "bf16-mixed", "max_epochs": 3, "callbacks": StochasticWeightAveraging(0.01, 1)}
        trainer(strategy, devices=devices_for("fsdp"), **options).fit(model := copy.deepcopy(start), texts(14))
        return model

    start = Tiny().float()
    assert_same(fitted(FSDP(["Block"])), fitted("ddp"), tolerance=1e-2 if REAL else 1e-5)
