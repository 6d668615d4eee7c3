"""The time and the memory that it takes to plan Llama 2 7B's architecture on 64 ranks. It needs transformers."""

import resource
import time

import torch
import transformers
from torch.utils.data import DataLoader

import instep


class Llama(instep.Module):
    def __init__(self):
        super().__init__()
        with instep.empty_weights():
            self.lm = transformers.LlamaForCausalLM(transformers.LlamaConfig(use_cache=False))

    def training_step(self, batch, batch_idx):
        return self.lm(input_ids=batch, attention_mask=torch.ones_like(batch), labels=batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def main():
    trainer, times = instep.Trainer(precision="bf16-mixed", gradient_clip_val=1.0), []
    trainer.print = lambda text: (print(text, flush=True), times.append(time.perf_counter()))
    model, data, began = Llama(), DataLoader(torch.randint(32_000, (2048, 2048)), 256), time.perf_counter()
    trainer.plan(model, data, devices=8, num_nodes=8, device_memory="80GB")
    rows = times[:-1]
    seconds = [f"{end - start:.0f}" for start, end in zip([began, *rows], rows, strict=False)]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"\nSeconds for each candidate: {', '.join(seconds)}. The process's peak: {peak:.2f} GB.")


if __name__ == "__main__":
    main()
