"""The peak that `plan` gives, against that of a real run on the CPU.

The real peak is the most that torch's allocator has handed out in rank 0, from the second update on, by torch's
profiler. It includes the kernels' own temporary tensors. Under model_parallel_ddp one process holds both of a rank's
devices, so both figures are for the two together.
"""

import json
import tempfile
from pathlib import Path

import torch
from lightning.pytorch import Callback
from torch import nn
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils.data import DataLoader, TensorDataset

import instep
from instep.strategies import DDP, FSDP, ModelParallelDDP

UPDATES = 3
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        normed = self.first(x)
        heads = [own(normed).unflatten(2, (-1, 32)).transpose(1, 2) for own in (self.query, self.key, self.value)]
        x = x + self.out(nn.functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.second(x))))


def mlp(width):
    layers = [nn.Sequential(nn.Linear(4 * width, 4 * width), nn.ReLU()) for _ in range(6)]
    return nn.Identity(), layers, nn.Linear(4 * width, 10)


def conv_net(width):
    def stage(inputs):
        return nn.Sequential(nn.Conv2d(inputs, width // 4, 3, padding=1), nn.GroupNorm(4, width // 4), nn.ReLU())

    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width // 4, 10))
    return stage(3), [stage(width // 4) for _ in range(6)], head


def transformer(width):
    return nn.Embedding(8 * width, width), [Block(width) for _ in range(4)], nn.Linear(width, 8 * width)


def samples(build, width):
    """The inputs and the targets of one batch."""
    if build is transformer:
        return torch.randint(8 * width, (2, 16, width // 2))
    inputs = torch.randn(width, 4 * width) if build is mlp else torch.randn(32, 3, width // 8, width // 8)
    return inputs, torch.randint(10, (len(inputs),))


class Model(instep.Module):
    """It is built in the rank, where the profiler sees its weights."""

    def __init__(self, build, width):
        super().__init__()
        self.build, self.width = build, width

    def configure_model(self):
        self.stem, layers, self.head = self.build(self.width)
        self.layers = nn.Sequential(*layers)

    def training_step(self, batch, batch_idx):
        logits = self.head(self.layers(self.stem(batch[0])))
        return nn.functional.cross_entropy(logits.flatten(0, -2), batch[1].flatten())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def peak_in(profiler):
    """It misses what gloo's own threads free. Such a block goes when its address is handed out again."""
    events = list(profiler.profiler.kineto_results.experimental_event_tree())
    for event in events:
        events += event.children
    live, peak, counts = {}, 0, False
    for event in sorted(events, key=lambda own: own.start_time_ns):
        counts |= event.name == "update 1"
        if event.name == "[memory]":
            start, size = event.extra_fields.ptr, event.extra_fields.alloc_size
            live = {at: own for at, own in live.items() if at + own <= start or at >= start + abs(size)}
            live |= {start: size} if size > 0 else {}
            peak = max(peak, sum(live.values()) * counts)
    return peak


class Peak(Callback):
    """Writes the peak to `path`."""

    def __init__(self, path):
        self.path = path

    def setup(self, trainer, module, stage):
        self.profiler = profile(activities=[ProfilerActivity.CPU], profile_memory=True)
        self.profiler.start()

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        with record_function(f"update {trainer.global_step}"):
            pass

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if trainer.global_step < UPDATES:
            return
        profiler = vars(self).pop("profiler")
        profiler.stop()
        peak = peak_in(profiler)
        if trainer.is_global_zero:
            Path(self.path).write_text(json.dumps(peak))


def compare(build, width, strategy, devices, **settings):
    """The planned peak and the real one, in bytes."""
    torch.manual_seed(0)
    inputs, targets = samples(build, width)
    batches = UPDATES * settings.get("accumulate_grad_batches", 1)
    data = DataLoader(TensorDataset(*(torch.cat([own] * batches) for own in (inputs, targets))), len(inputs))
    with tempfile.TemporaryDirectory() as folder:
        options = QUIET | settings | {"accelerator": "cpu", "max_epochs": 1, "default_root_dir": folder, "seed": 0}
        planner = instep.Trainer(**options)
        planner.print = lambda _: None
        (estimate,) = planner.plan(Model(build, width), data, devices=devices, strategy=strategy, only=True).estimates
        trainer = instep.Trainer(strategy=strategy, devices=devices, callbacks=Peak(f"{folder}/peak"), **options)
        trainer.silent = True
        trainer.fit(Model(build, width), data)
        return estimate.peak_of_rank, json.loads(Path(folder, "peak").read_text())


STRATEGIES = {
    "single": ("single", 1),
    "ddp": (DDP(), 2),
    "model_parallel_ddp": (ModelParallelDDP(), 4),
    "fsdp": (FSDP(blocks=["layers.*"]), 2),
}
SPLIT = {f"layers.*.{name}": "colwise" for name in ("query", "key", "value", "up")}
SPLIT |= {f"layers.*.{name}": "rowwise" for name in ("out", "down")}
LEVERS = {
    "`ddp`, `bf16-mixed`": (DDP(), 2, {"precision": "bf16-mixed"}),
    "`ddp`, micro-batches of 2": (DDP(), 2, {"micro_batch_size": 2}),
    "`ddp`, 3 batches accumulated": (DDP(), 2, {"accumulate_grad_batches": 3}),
    "`fsdp`, `bf16-mixed`": (FSDP(blocks=["layers.*"]), 2, {"precision": "bf16-mixed"}),
    "`fsdp`, no blocks": (FSDP(blocks=[]), 2, {}),
    "`fsdp`, checkpointed": (FSDP(blocks=["layers.*"], activation_checkpointing=["layers.*"]), 2, {}),
    "`fsdp`, 2 replicas × 2 shards": (FSDP(blocks=["layers.*"], replicas=2), 4, {}),
    "`fsdp`, 2 shards × 2 tensor-parallel": (FSDP(blocks=["layers.*"], tensor_parallel=2, tensor_plan=SPLIT), 4, {}),
}


def cell(planned, real):
    return f"{planned / 1e6:.1f} / {real / 1e6:.1f} ({planned / real - 1:+.1%})"


def main():
    print("| Planned / measured, in MB | " + " | ".join(f"`{name}`" for name in STRATEGIES) + " |\n" + "|---" * 5 + "|")
    for name, build in {"MLP": mlp, "Conv net": conv_net, "Transformer": transformer}.items():
        print(f"| {name} | " + " | ".join(cell(*compare(build, 256, *own)) for own in STRATEGIES.values()) + " |")
    print("\n| The transformer under | Planned / measured, in MB |\n|---|---|")
    for name, (strategy, devices, settings) in LEVERS.items():
        print(f"| {name} | {cell(*compare(transformer, 256, strategy, devices, **settings))} |")


if __name__ == "__main__":
    main()
