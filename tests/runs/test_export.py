"""`instep export` gives a row for each sample, whatever shape the outputs have."""

import os
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from kit import RELEASED, Regression, trainer
from torch.utils.data import DataLoader


def predicted(step, count=11, loaders=1):
    class Own(Regression):
        def predict_step(self, batch, batch_idx, dataloader_idx=0):
            return step(batch + 100 * dataloader_idx)

    trainer().predict(Own(), [DataLoader(range(count), 4)] * loaders, output_dir="out", overwrite=True)


def table(main, *flags):
    from pyarrow import parquet

    main("export", "out", "rows.parquet", *flags)
    return parquet.read_table("rows.parquet").to_pydict()


@dataclass
class Pair:
    name: list
    grid: torch.Tensor


def test_one_field_is_a_plain_array_and_several_are_a_structured_one(main):
    predicted(
        lambda x: {"pair": Pair([f"é{n}" for n in x], x.view(-1, 1, 1).expand(-1, 2, 3).bfloat16()), "odd": x % 2 > 0}
    )
    names, grids = [f"é{n}" for n in range(11)], np.arange(11.0).reshape(-1, 1, 1).repeat(2, 1).repeat(3, 2)
    assert "11 rows\n  pair.name: text\n  pair.grid: float32 2 × 3\n  odd: bool" in main("export", "out", "all.npy").out
    rows = np.load("all.npy", mmap_mode="r")
    assert (rows["pair.name"].tolist(), rows["pair.grid"].tolist()) == (names, grids.tolist())
    main("export", "out", "one.npy", "--field", "pair.grid")
    np.testing.assert_array_equal(np.load("one.npy"), grids.astype(np.float32), strict=True)
    assert table(main) == {"pair.name": names, "pair.grid": grids.tolist(), "odd": [n % 2 > 0 for n in range(11)]}


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (lambda x: [x, -x], {"0": [*range(8)], "1": [*range(0, -8, -1)]}),
        (lambda x: [torch.full((3,), n) for n in x], {"output": [[n] * 3 for n in range(8)]}),
        (
            lambda x: [{"boxes": torch.ones(n % 3, 2), "id": n} for n in x.tolist()],
            {"boxes": [[[1, 1]] * (n % 3) for n in range(8)], "id": [*range(8)]},
        ),
        (lambda x: [[n] * (n % 2) for n in x.tolist()], {"output": [[n] * (n % 2) for n in range(8)]}),
        (lambda x: x[:, None].expand(-1, x[-1] // 3), {"output": [[n] * (1 + n // 4) for n in range(8)]}),
        (lambda x: x.sum(), {"output": [6, 22]}),
        (lambda x: x.numpy() if x[0] else None, {"output": [4, 5, 6, 7]}),
    ],
)
def test_outputs_of_other_shapes(main, step, expected):
    predicted(step, count=8)
    assert table(main) == expected


def test_a_list_as_long_as_the_batch_is_never_guessed(main):
    def layers(batch):
        return [batch + 10 * layer for layer in range(4)]

    predicted(layers, count=6)
    assert table(main)["3"] == [*range(30, 36)]
    predicted(layers, count=8)
    assert "--field output" in main("export", "out", "a.npy", status=2).err
    assert table(main, "--field", "3") == {"3": [*range(30, 38)]}
    assert table(main, "--field", "output")["output"][1] == [10, 11, 12, 13]
    predicted(lambda batch: batch.expand(7, -1), count=8)
    with pytest.warns(UserWarning, match="4 samples and gives 7 row"):
        table(main)


def test_what_cannot_be_exported_is_named_and_leaves_no_file(main):
    predicted(lambda x: {"ragged": [torch.ones(n) for n in x], "loss": x.sum(), "id": x}, loaders=2)
    for words, message in [
        (["out", "a.csv"], "ends in .npy or .parquet"),
        (["nowhere", "a.npy"], "not a folder of predictions"),
        (["out", "a.npy"], "2 loader(s). Choose one with --loader"),
        (["out", "a.npy", "--loader", "0"], "`ragged` 4, `loss` a single value, `id` 4"),
        (["out", "a.npy", "--loader", "0", "--field", "ragged"], "Export to .parquet"),
        (["out", "a.npy", "--loader", "0", "--field", "ids"], "Did you mean `id`?"),
        (["out"], "required: OUT"),
    ]:
        assert message in main("export", *words, status=2).err
    assert os.listdir() == ["out"]
    assert table(main, "--loader", "1", "--field", "id") == {"id": [*range(100, 111)]}


def test_a_folder_of_version_1(main):
    main("export", str(RELEASED / "predictions-1"), "a.npy")
    assert np.load("a.npy").tolist() == list(range(11))
