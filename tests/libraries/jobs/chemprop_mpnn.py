"""chemprop: a message-passing net on molecules. Its schedule reads the Trainer, and its batches are its own class."""

import lightning.pytorch as pl
import numpy as np
import torch
from chemprop import data, models, nn
from common import WHERE, finish


def main():
    smiles = [f"{'C' * length}{end}" for length in range(1, 9) for end in ("", "O", "N", "Cl")]
    points = [data.MoleculeDatapoint.from_smi(own, np.array([len(own) / 5])) for own in smiles]
    train, val = (data.build_dataloader(data.MoleculeDataset(own), 8, shuffle=False) for own in (points, points[::3]))
    torch.manual_seed(0)
    passing, head = nn.BondMessagePassing(d_h=16), nn.RegressionFFN(input_dim=16, hidden_dim=8)
    model = models.MPNN(passing, nn.MeanAggregation(), head, warmup_epochs=1, metrics=[nn.RMSE(), nn.MAE()])
    trainer = pl.Trainer(**WHERE, max_epochs=3, callbacks=pl.callbacks.ModelCheckpoint(monitor="val_loss"))
    trainer.fit(model, train, val)
    (tested,) = trainer.test(model, val)
    predicted = torch.cat(trainer.predict(model, val))
    errors = predicted.squeeze(1) - torch.tensor([own.y[0] for own in points[::3]])
    assert abs(errors.abs().mean() - tested["test/mae"]) < 1e-5  # every molecule once, and in order
    models.MPNN.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    finish(trainer, model, rmse=tested["test/rmse"])


if __name__ == "__main__":
    main()
