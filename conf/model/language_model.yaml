_target_: instep.examples.language_model.LanguageModel
name: HuggingFaceTB/SmolLM2-135M-Instruct   # on the Hub, or a folder
lora_rank: 0           # above 0, only adapters of this rank are trained
lora_alpha: 16.0
lora_layers: null      # such as [q_proj,v_proj]; by default those of the attention
export_dir: exported   # within the run folder; null for no export
