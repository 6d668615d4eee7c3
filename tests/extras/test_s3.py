"""Checkpoints in a bucket of moto's S3 server, which runs in this process."""

import logging

import fsspec
import pytest
from kit import assert_same, free_port, plain, trainer
from large_kit import Pretrained, Tiny, empty, on_mesh, pretrained, texts, weights_of
from safetensors.torch import load_file

import instep

pytestmark = pytest.mark.extras


@pytest.fixture(scope="module")
def bucket():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{(port := free_port())}")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_EC2_METADATA_DISABLED"):
            patch.setenv(name, "true")
        (server := ThreadedMotoServer("127.0.0.1", port, verbose=False)).start()
        (files := fsspec.filesystem("s3", use_listings_cache=False)).mkdir("bucket")
        yield files
        server.stop()


@pytest.mark.parametrize(("format", "asynchronous"), [("sharded", True), ("file", False)])
def test_a_run_saves_prunes_falls_back_resumes_and_exports(bucket, format, asynchronous, main):
    def options(epochs):
        saver = instep.RunCheckpoint(format=format, asynchronous=asynchronous)
        return {"max_epochs": epochs, "default_root_dir": root, "callbacks": [saver], "enable_checkpointing": True}

    root, (model, whole) = f"s3://bucket/{format}", pretrained()
    on_mesh((1, 2, 1), logger=True, **options(3)).fit(model, texts())
    names = [own.rpartition("/")[2] for own in bucket.ls(f"{root}/checkpoints")]
    assert sorted(names) == ["epoch001-step000008.ckpt", "epoch002-step000012.ckpt", "last.ckpt"]
    assert bucket.cat(f"{root}/metrics.csv").count(b"\n") == 1 + 3
    main("export", f"{root}/checkpoints/last.ckpt", "net.safetensors", "--submodule", "net")
    assert_same(load_file("net.safetensors"), weights_of(model.net), tolerance=0)
    assert_same(Tiny.load_from_checkpoint(f"{root}/checkpoints/last.ckpt"), model, tolerance=0)
    if format == "sharded":
        assert len(bucket.ls(f"{root}/checkpoints/last.ckpt")) == 1
    for name in [own for own in bucket.find(f"{root}/checkpoints") if "epoch001" not in own and "index" not in own]:
        bucket.pipe(name, bytes(own ^ (number == 99) for number, own in enumerate(bucket.cat(name))))
    with pytest.warns(UserWarning, match=r"is damaged. Falling back on .*step000008"):
        on_mesh((1, 3, 1), logger=True, **options(4)).fit(model := empty(Pretrained), texts(), ckpt_path="last")
    assert_same(model, plain(whole, texts(), epochs=4))
    assert bucket.cat(f"{root}/metrics.csv").count(b"\n") == 1 + 4


def test_the_command_line_keeps_its_run_folder_here_and_its_checkpoints_there(bucket, main):
    where = ["callbacks.checkpoint.dirpath=s3://bucket/cli", "trainer.default_root_dir=run"]
    main("fit", *where, "trainer.max_epochs=1", "trainer.accelerator=cpu")
    assert "going on from s3://bucket/cli/last.ckpt" in main("resume", "run", "trainer.max_epochs=2").out
    assert "test/accuracy" in main("test", "run", "best").out
    assert (
        "callbacks.checkpoint.dirpath=s3://b" in main("fit", "trainer.default_root_dir=s3://bucket/run", status=2).err
    )
    with pytest.raises(instep.ConfigError, match=r"There is no checkpoint at s3://bucket/cli/lost.ckpt"):
        trainer().validate(Tiny(), texts(), ckpt_path="s3://bucket/cli/lost.ckpt")
