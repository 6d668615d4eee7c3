_target_: instep.examples.shapes.Shapes
samples: 1024
batch_size: 32
num_workers: 0
