_target_: instep.examples.volumes.Windows
path: null   # an .npy of shape (depth, height, width); by default a generated volume
size: 96
window: 16
stride: 8
batch_size: 16
num_workers: 0
