"""`to_onnx` after a fit, run by ONNX Runtime."""

import lightning.pytorch as pl
import onnxruntime
import torch
from common import WHERE, finish
from small import Net, rows
from torch.utils.data import DataLoader


def main():
    model, trainer, x = Net(), pl.Trainer(**WHERE, max_epochs=1), rows().tensors[0]
    trainer.fit(model, DataLoader(rows(), 8))
    model.to_onnx("model.onnx", x, input_names=["x"])
    (out,) = onnxruntime.InferenceSession("model.onnx").run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(out), model(x))
    finish(trainer, model)


if __name__ == "__main__":
    main()
