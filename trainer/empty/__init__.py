"""Models that are built without weights.

recording.py              `empty_weights`: parameters go to `meta`, and all that is done to them is written down
recipes.py                that record, and how it is played back for one tensor
pretrained.py             the safetensors files that `initial_weights` names
transformers_compat.py    how a transformers model names them there
sources.py                puts it together: where each empty tensor's values come from
loading.py                `load_from_checkpoint` for such a model
"""
