"""One update, from a window of batches to a step of the optimisers. Start with `train_step.py`."""
