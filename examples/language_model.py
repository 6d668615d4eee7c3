"""Fine-tuning a causal language model from Hugging Face. No process ever builds it whole."""

import math
import os
import shutil
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import instep
from instep import optim

from .texts import IGNORED, cached_file, from_hub

_LAYERS = ("Linear", "Conv1D")  # GPT-2 has the second, whose weight is transposed


class Adapter(nn.Module):
    """LoRA (Hu et al., 2021): a low-rank term that is added to the output of a frozen `layer`. It starts at zero."""

    def __init__(self, layer: Any, rank: int, alpha: float) -> None:
        super().__init__()
        self.transposed, self.scale = not isinstance(layer, nn.Linear), alpha / rank
        outputs, inputs = layer.weight.shape[:: -1 if self.transposed else 1]
        self.down, self.up = nn.Linear(inputs, rank, bias=False), nn.Linear(rank, outputs, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        term: Tensor = self.up(self.down(x)) * self.scale
        return term

    def merged(self, weight: Tensor) -> Tensor:
        """The layer's `weight`, with this term in it."""
        term = self.up.weight @ self.down.weight * self.scale
        return weight + (term.T if self.transposed else term)


def _add_adapter(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output + layer.lora(inputs[0])  # type: ignore[no-any-return]


class LanguageModel(instep.Module):
    """Learns to predict each next token. Every token weighs the same, whichever text and rank it is in.

    Args:
        name: A model on the Hugging Face Hub, or a folder that `save_pretrained` has written.
        lora_rank: Above 0, freeze the model and train adapters of this rank.
        lora_alpha: Each adapter's output is scaled by `lora_alpha / lora_rank`.
        lora_layers: The layers to adapt, by the last part of their names. By default the attention's.
        export_dir: Where the trained model goes, within the run folder, with any adapters merged. None for nowhere.
        optimizer: As in `instep.optim.configure`.
        scheduler: As in `instep.optim.configure`.
    """

    def __init__(
        self,
        name: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
        lora_rank: int = 0,
        lora_alpha: float = 16.0,
        lora_layers: Sequence[str] | None = None,
        export_dir: str | None = "exported",
        optimizer: Any = None,
        scheduler: Any = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters("name", "lora_rank", "lora_alpha", "lora_layers")
        if lora_rank < 0:
            raise instep.ConfigError(f"model.lora_rank={lora_rank} must be a count, or 0 to train all weights.")
        self.name, self.export_dir = name, export_dir
        self.make_optimizer, self.make_scheduler = optimizer, scheduler
        config = from_hub("AutoConfig", name)
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise instep.ConfigError(f"{name} is a {config.model_type} model, which does not predict the next token.")
        with instep.empty_weights():
            self.lm: Any = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
            if lora_rank:
                self._add_adapters(lora_rank, lora_alpha, lora_layers)

    def _add_adapters(self, rank: int, alpha: float, wanted: Sequence[str] | None) -> None:
        layers = {name: own for name, own in self.lm.named_modules() if type(own).__name__ in _LAYERS}
        last = {name: name.rpartition(".")[2] for name in layers}
        chosen = [name for name in layers if (last[name] in wanted if wanted else "att" in name.rpartition(".")[0])]
        if not chosen or set(wanted or ()) - set(last.values()):
            raise instep.ConfigError(f"Choose model.lora_layers from: {', '.join(dict.fromkeys(last.values()))}.")
        self.lm.requires_grad_(False)
        self.lm._keys_to_ignore_on_load_missing = {*(self.lm._keys_to_ignore_on_load_missing or ()), r"\.lora\."}
        for name in chosen:
            layers[name].lora = Adapter(layers[name], rank, alpha)
            layers[name].register_forward_hook(_add_adapter)

    def initial_weights(self) -> Mapping[str, str]:
        return {"lm": self.name}

    def _step(self, batch: Mapping[str, Tensor], stage: str) -> dict[str, Tensor]:
        """The next-token loss. Padding is on the right, where a causal model never looks, so it needs no mask."""
        targets = batch["labels"][:, 1:]
        positions = getattr(self.lm.config, "max_position_embeddings", math.inf)
        if targets.shape[1] > positions:
            raise instep.ConfigError(f"{self.name} takes up to {positions} tokens. Lower data.max_length to that.")
        logits = self.lm(input_ids=batch["input_ids"][:, :-1], use_cache=False).logits
        logits = logits.flatten(0, 1).to(torch.promote_types(logits.dtype, torch.float32))
        loss = nn.functional.cross_entropy(logits, targets.flatten(), ignore_index=IGNORED)
        tokens = (targets != IGNORED).sum()
        self.log(f"{stage}/loss", loss, prog_bar=True, batch_size=tokens)
        return {"loss": loss, "weight": tokens}

    def training_step(self, batch: Mapping[str, Tensor], batch_idx: int) -> dict[str, Tensor]:
        return self._step(batch, "train")

    def validation_step(self, batch: Mapping[str, Tensor], batch_idx: int) -> None:
        self._step(batch, "val")

    def on_validation_epoch_end(self) -> None:
        self.log("val/perplexity", self.trainer.callback_metrics["val/loss"].exp(), prog_bar=True)

    def configure_optimizers(self) -> Any:
        return optim.configure(self, self.make_optimizer, self.make_scheduler)

    def on_train_end(self) -> None:
        trainer: Any = self.trainer
        if self.export_dir is None or trainer.fast_dev_run:
            return
        folder = os.path.join(trainer.default_root_dir, os.path.expanduser(self.export_dir))
        with trainer.whole_model(), torch.no_grad():
            if trainer.is_global_zero:
                weights = {name: own for name, own in self.lm.state_dict().items() if ".lora." not in name}
                for name, adapter in self.lm.named_modules():
                    if isinstance(adapter, Adapter):
                        key = name.removesuffix("lora") + "weight"
                        weights[key] = adapter.merged(weights[key])
                self.lm.save_pretrained(folder, state_dict=weights)
                if (own := cached_file(self.name, "generation_config.json")) is not None:  # such as its stop tokens
                    shutil.copyfile(own, os.path.join(folder, "generation_config.json"))
                from_hub("AutoTokenizer", self.name).save_pretrained(folder)
                self.print(f"exported to {folder}")
