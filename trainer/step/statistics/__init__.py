"""Statistics over samples that one forward pass does not hold: those of other ranks, replicas and micro-batches."""
