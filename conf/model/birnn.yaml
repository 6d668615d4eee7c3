_target_: instep.examples.birnn.SplitBiRNN
symbols: ${data.symbols}
hidden: 32
layers: 2
