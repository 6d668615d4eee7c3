"""Format 2 keeps the guarantees of format 1, and checkpoints hold no more than they must."""

import os
import pickle
import shutil
import time
from pathlib import Path

import fsspec
import pytest
import torch
from kit import assert_same, note, notes, plain, trainer
from large_kit import Pretrained, Tiny, empty, on_mesh, pretrained, texts, weights_of
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import load_file, save_file
from torch import nn

import instep
from instep.checkpoints import files, seals, sharded


def saving(strategy="single", replicas=None, epochs=1, root=".", callbacks=(), **options):
    own = {"max_epochs": epochs, "default_root_dir": root, "callbacks": [instep.RunCheckpoint(**options), *callbacks]}
    make = on_mesh if isinstance(strategy, tuple) else lambda name, **rest: trainer(name, replicas, **rest)
    return make(strategy, enable_checkpointing=True, **own)


def disk_use(folder):
    return sum({own.stat().st_ino: own.stat().st_size for own in Path(folder).rglob("*") if own.is_file()}.values())


def test_any_strategy_and_world_size_goes_on_from_it_and_the_same_mesh_bit_for_bit():
    model, whole = pretrained()
    saving((1, 2, 2)).fit(model, texts())
    assert sorted(own[-10:] for own in os.listdir("checkpoints/last.ckpt")) == [
        *(f"0000{n}.part" for n in range(4)),
        "index",
    ]
    stored = sum(own.stat().st_size - seals.SEAL_BYTES for own in Path("checkpoints").glob("last.ckpt/*.part"))
    assert stored == 2 * (sum(own.nbytes for own in whole.parameters()) - 8)  # with momentum, and without the scalar
    assert disk_use("checkpoints") == stored + 4 * seals.SEAL_BYTES + sum(map(os.path.getsize, Path().rglob("index")))
    on_mesh((1, 2, 2), max_epochs=2).fit(unbroken := empty(Pretrained), texts())
    os.remove("net.safetensors")
    for own, model in [
        (trainer(max_epochs=2), Tiny()),
        (trainer("dp", max_epochs=2), empty(Pretrained)),
        (trainer("ddp", 3, max_epochs=2), empty(Pretrained)),
        (trainer("fsdp", 3, max_epochs=2), Tiny()),
        (on_mesh((1, 2, 2), max_epochs=2), empty(Pretrained)),
    ]:
        own.fit(model, texts(), ckpt_path="checkpoints/last.ckpt/")
        assert_same(model, plain(whole, texts(), epochs=2))
    assert_same(model, unbroken, tolerance=0)
    assert_same(Tiny.load_from_checkpoint("checkpoints/last.ckpt"), plain(whole, texts()))


def test_the_format_is_chosen_by_the_model_and_the_strategy_and_ties_are_saved_once():
    for strategy, model, options, is_folder in [
        ("fsdp", Tiny(), {}, False),
        ("ddp", empty(), {}, False),
        ("fsdp", empty(), {"format": "file"}, False),
        ("ddp", Tiny(), {"format": "sharded"}, True),
        ("single", Tiny(), {"asynchronous": True}, False),
    ]:
        saving(strategy, **options).fit(model, texts(7))  # in one folder, so that each replaces the last one's
        assert os.path.isdir("checkpoints/last.ckpt") == is_folder
        saved = files.read("checkpoints/last.ckpt")["state_dict"]
        assert_same({name: own.clone() for name, own in saved.items()}, model, tolerance=0)
        tied = saved["net.head.weight"], saved["net.embedding.weight"]
        assert tied[0] is tied[1] or tied[0].data_ptr() == tied[1].data_ptr() != 0
    on_mesh((1, 3, 1), max_epochs=2).fit(resumed := empty(), texts(7), ckpt_path="checkpoints/last.ckpt")
    trainer(max_epochs=2).fit(model, texts(7), ckpt_path="checkpoints/last.ckpt")
    assert_same(resumed, model)


def test_a_large_files_last_is_a_second_name():
    model = Tiny()
    model.large = nn.Linear(300, 300).double()
    saving().fit(model, texts(7))
    assert os.path.samefile("checkpoints/last.ckpt", "checkpoints/epoch000-step000001.ckpt")


class Evil:
    def __reduce__(self):
        return open, ("ran", "w")


def test_damage_is_found_and_no_code_is_run():
    saving(epochs=2, format="sharded").fit(Tiny(), texts(7))
    shutil.copytree("checkpoints", "whole")
    earlier = next(Path("whole").glob("epoch000*/*.part")).read_bytes()

    def flip(path):
        path.write_bytes(bytes(own ^ (number == 999) for number, own in enumerate(path.read_bytes())))

    for pattern, damage in [
        ("*.part", flip),
        ("*.part", Path.unlink),
        ("*.part", lambda path: os.truncate(path, 100)),
        ("*.part", lambda path: path.write_bytes(earlier)),
        ("index", flip),
        ("index", lambda path: path.write_bytes(pickle.dumps(Evil()))),
    ]:
        shutil.rmtree("checkpoints")
        shutil.copytree("whole", "checkpoints")
        damage(next(Path("checkpoints/last.ckpt").glob(pattern)))
        with pytest.raises(instep.ConfigError, match=r"last.ckpt is damaged"):
            trainer().validate(Tiny(), texts(7), ckpt_path="checkpoints/last.ckpt")
        with pytest.warns(UserWarning, match=r"last.ckpt is damaged. Falling back on .*step000002"):
            trainer().validate(Tiny(), texts(7), ckpt_path="last", verbose=False)
    index = torch.load("whole/last.ckpt/index", weights_only=True)
    for change, message in [
        ({"callbacks": Evil()}, "could run code"),
        ({"instep": index["instep"] | {"version": 3}}, "version 3, and this instep reads up to 2"),
    ]:
        seals.save_sealed(index | change, "checkpoints/last.ckpt/index")
        with pytest.raises(instep.ConfigError, match=message):
            trainer().validate(Tiny(), texts(7), ckpt_path="checkpoints/last.ckpt")
    assert not os.path.exists("ran")


class SlowDisk(Callback):
    """Holds each rank's write until training has gone two steps further, or lets one rank's fail."""

    def __init__(self, failing=None):
        self.failing = failing

    def setup(self, trainer, module, stage):
        write = sharded.Save.write_part

        def late(save):
            step = trainer.global_step
            while trainer.global_step < min(step + 2, 8):
                time.sleep(0.01)
            note("later", trainer.global_step - step)
            if (step, trainer.global_rank) == self.failing:
                raise OSError(28, "No space left on device")
            write(save)

        sharded.Save.write_part = late


def test_a_save_in_the_background_holds_the_weights_of_its_step_and_its_failure_is_loud():
    model, whole = pretrained()
    saving((1, 2, 1), epochs=2, asynchronous=True, callbacks=[SlowDisk()]).fit(model, texts())
    assert max(notes("later")) >= 2
    assert_same(Tiny.load_from_checkpoint("checkpoints/epoch000-step000004.ckpt"), plain(whole, texts()))
    assert_same(Tiny.load_from_checkpoint("checkpoints/last.ckpt"), model, tolerance=0)
    own = saving((1, 2, 1), epochs=2, root="full", asynchronous=True, keep=1, callbacks=[SlowDisk(failing=(8, 1))])
    with pytest.raises(OSError, match="No space left"):
        own.fit(empty(Pretrained), texts())
    assert sorted(os.listdir("full/checkpoints")) == ["epoch000-step000004.ckpt", "last.ckpt"]
    assert files.read("full/checkpoints/last.ckpt")["global_step"] == 4


def test_lightnings_callback_saves_and_prunes_folders():
    callback = ModelCheckpoint(monitor="val/loss", save_last=True)
    own = on_mesh((1, 2, 1), max_epochs=3, callbacks=[callback], enable_checkpointing=True)
    own.fit(model := empty(), texts(7), texts(7))
    assert sorted(os.listdir("checkpoints")) == ["epoch=2-step=3.ckpt", "last.ckpt"]
    assert len(os.listdir("checkpoints/last.ckpt")) == 3
    (scores,) = trainer().validate(Tiny(), texts(7), ckpt_path=callback.best_model_path, verbose=False)
    assert scores["val/loss"] == pytest.approx(model.loss(texts(7).dataset).item())


class Adapted(Pretrained):
    """Trains an adapter on a frozen base, and keeps an average of it, which is frozen too."""

    def __init__(self):
        super().__init__()
        self.net.requires_grad_(False)
        self.adapter = nn.Parameter(torch.zeros(11, dtype=torch.float64))
        self.average = nn.Parameter(torch.zeros(11, dtype=torch.float64), requires_grad=False)

    def errors(self, ids):
        return nn.functional.cross_entropy((self.net(ids[:, :-1]) + self.adapter).mT, ids[:, 1:], reduction="none")

    def on_train_batch_end(self, *_):
        self.average.data.lerp_(self.adapter.data, 0.5)


@pytest.mark.parametrize("format", ["file", "sharded"])
def test_trainable_only_saves_what_has_changed_and_refuses_another_base(format):
    model, whole = pretrained(Adapted)
    trainer(max_epochs=2).fit(expected := empty(Adapted), texts())
    saving((1, 2, 2), trainable_only=True, format=format).fit(model, texts())
    assert list(files.read("checkpoints/last.ckpt")["state_dict"]) == ["adapter", "average"]
    saving((1, 3, 1), epochs=2, trainable_only=True).fit(model := empty(Adapted), texts(), ckpt_path="last")
    assert_same(model, expected)
    assert list(files.read("checkpoints/last.ckpt")["state_dict"]) == ["adapter", "average"]
    with instep.empty_weights():
        loaded = Adapted.load_from_checkpoint("checkpoints/last.ckpt")
    assert_same(loaded, expected)
    weights = weights_of(whole.net)
    weights["blocks.1.mlp.0.weight"] = weights["blocks.1.mlp.0.weight"].flip(0)
    save_file(weights, "net.safetensors")
    with pytest.raises(instep.ConfigError, match=r"another base model: `net.blocks.1.mlp.0.weight` had other values"):
        trainer().validate(empty(Adapted), texts(), ckpt_path="last")


@pytest.mark.parametrize("format", ["file", "sharded"])
def test_a_run_folder_at_a_url(format):
    root, expected = f"memory://{format}/run", plain(model := Tiny(), texts(), epochs=4)
    saving(epochs=3, root=root, format=format).fit(model, texts())
    names = [os.path.basename(own) for own in fsspec.filesystem("memory").ls(f"{root}/checkpoints", detail=False)]
    assert sorted(names) == ["epoch001-step000008.ckpt", "epoch002-step000012.ckpt", "last.ckpt"]
    saving(epochs=4, root=root, format=format).fit(model := empty(), texts(), ckpt_path="last")
    assert_same(model, expected)
    assert not os.listdir()


@pytest.mark.parametrize("format", ["file", "sharded"])
def test_export_to_safetensors_a_folder_and_one_file(main, format):
    saving(format=format, root="run").fit(model := Tiny(), texts())
    main("export", "run/checkpoints/last.ckpt", "net.safetensors", "--submodule", "net")
    assert_same(load_file("net.safetensors"), weights_of(model.net), tolerance=0)
    for size, count in [("1e-5", 3), ("5", 1)]:
        main("export", "run", "folder", "--submodule", "net", "--shard-gb", size)
        assert len(list(Path("folder").glob("*.safetensors"))) == count
        (again := empty(Pretrained)).source = "folder"
        trainer(max_epochs=0).fit(again, texts())
        assert_same(again, model, tolerance=0)
    main("export", "run/checkpoints/last.ckpt", "one.ckpt")
    assert_same(torch.load("one.ckpt", weights_only=True)["state_dict"], model, tolerance=0)
    for path, resumed in [("one.ckpt", again := Tiny()), ("run/checkpoints/last.ckpt", model)]:
        trainer(max_epochs=2).fit(resumed, texts(), ckpt_path=path)
    assert_same(again, model, tolerance=0)
    assert "Did you mean `net`" in main("export", "one.ckpt", "out", "--submodule", "nett", status=2).err
    assert "is a checkpoint" in main("export", "one.ckpt", "out.npy", status=2).err
