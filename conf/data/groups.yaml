_target_: instep.examples.fairness.Groups
samples: 16384
batch_size: 64
