_target_: instep.examples.digits.Digits
path: null   # an .npz with `images` and `labels`; by default the digits of scikit-learn
batch_size: 64
num_workers: 0
