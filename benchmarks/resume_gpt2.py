"""A pretrained distilgpt2 with its own dropout, killed at 3 ranks and resumed under FSDP at 2, against one process.

It runs in float64, and needs transformers, about 16 GiB of memory, and 10 GiB of disk.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch
import transformers
from torch.utils.data import DataLoader

import instep

NAME, STEPS, BATCH, SAVED_AT = "distilbert/distilgpt2", 6, 5, 3


class LanguageModel(instep.Module):
    def __init__(self):
        super().__init__()
        self.net = transformers.AutoModelForCausalLM.from_pretrained(NAME, use_kernels=False).train()

    def training_step(self, batch, batch_idx):
        logits = self.net(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        labels = batch["labels"][:, 1:].flatten()
        loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels)  # transformers' is in float32
        return {"loss": loss, "weight": (labels != -100).sum()}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.trainer.world_size == 3 and self.global_step == SAVED_AT:
            self.trainer.save_checkpoint("checkpoints/saved.ckpt")
        if self.trainer.world_size == 3 and self.global_step > SAVED_AT:
            Path("ready").touch()
            time.sleep(600)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 5e-5)


def fit(strategy, devices, exact_noise=True, ckpt_path=None):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    texts = [f"Step {n} follows step {n - 1}." + " The weights move." * (n % 4) for n in range(STEPS * BATCH)]
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    data = DataLoader([dict(tokenizer(text)) for text in texts], BATCH, shuffle=True, collate_fn=collate)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    options = {"accelerator": "cpu", "precision": "64-true", "max_epochs": 1, "seed": 0, "exact_noise": exact_noise}
    trainer = instep.Trainer(strategy=strategy, devices=devices, enable_model_summary=False, **quiet, **options)
    trainer.fit(model := LanguageModel(), data, ckpt_path=ckpt_path)
    return model.state_dict()


def fit_and_kill():
    with subprocess.Popen([sys.executable, __file__, "job"]) as job:
        while not Path("ready").exists():
            assert job.poll() is None, "the job ended by itself"
            time.sleep(0.2)
        for process in [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def gap(one, other):
    return max((one[name] - other[name]).abs().max().item() for name in one)


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        fit_and_kill()
        resumed = fit("fsdp", 2, ckpt_path="checkpoints/saved.ckpt")
        whole = fit("single", 1)
        other_noise = gap(fit("single", 1, exact_noise=False), whole)
    print("\nlargest difference in a weight from the uninterrupted run in one process")
    print(f"  killed at 3 ranks, and resumed under fsdp at 2   {gap(resumed, whole):.1e}")
    print(f"  one process with other dropout masks             {other_noise:.1e}")
    assert gap(resumed, whole) < 1e-8


if __name__ == "__main__":
    fit("ddp", 3) if sys.argv[1:] == ["job"] else main()
