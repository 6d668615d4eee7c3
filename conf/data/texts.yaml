_target_: instep.examples.texts.Texts
tokenizer: ${model.name}
path: null       # a text or JSON Lines file, a folder or a list; by default the Python language reference
val_path: null   # by default `val_fraction` of the rows are held out
val_fraction: 0.05
field: text
max_length: 256
batch_size: 8
