"""gluonts: an estimator that builds its Trainer, trains on an endless stream, and reloads its best checkpoint."""

import numpy as np
import pandas as pd
import torch
from common import WHERE, finish
from gluonts.dataset.common import ListDataset
from gluonts.torch.model.simple_feedforward import SimpleFeedForwardEstimator
from gluonts.transform import ValidationSplitSampler


def main():
    start = pd.Period("2020-01-01", "D")
    data = ListDataset([{"start": start, "target": 2 + np.sin(np.arange(40) / 3 + shift)} for shift in range(12)], "D")
    torch.manual_seed(0)
    estimator = SimpleFeedForwardEstimator(
        prediction_length=3,
        context_length=8,
        hidden_dimensions=[6],
        batch_size=4,
        num_batches_per_epoch=5,
        train_sampler=ValidationSplitSampler(min_future=3),  # the default draws its windows at random
        trainer_kwargs=dict(WHERE, max_epochs=3),
    )
    out = estimator.train_model(data, validation_data=data)
    forecast = next(iter(out.predictor.predict(data)))
    finish(out.trainer, out.trained_net, val_loss=out.trainer.callback_metrics["val_loss"], forecast=forecast.mean[0])


if __name__ == "__main__":
    main()
