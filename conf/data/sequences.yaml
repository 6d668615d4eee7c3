_target_: instep.examples.birnn.Sequences
samples: 2000
length: 16
symbols: 8
batch_size: 50
