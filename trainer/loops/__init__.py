"""The loops: one for training, and one that validation, testing and prediction share."""
