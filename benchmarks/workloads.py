"""The models and data that every contender trains."""

import time

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, TensorDataset

WARM_UP = 5


class Timed(nn.Module):
    """Times `steps` training forwards, so that all contenders have the same clock. It waits for the device twice."""

    def __init__(self, net, steps):
        super().__init__()
        self.net, self.steps, self.done, self.stamps = net, steps, 0, []

    def forward(self, x):
        self.stamp(x.device)
        output = self.net(x)
        return output.logits.flatten(0, 1) if hasattr(output, "logits") else output

    @torch.compiler.disable
    def stamp(self, device):
        if self.done in (WARM_UP, self.steps - 1):
            if device.type != "cpu":
                torch.accelerator.synchronize(device)
            self.stamps.append(time.perf_counter())
        self.done += 1

    def microseconds(self):
        assert self.done == self.steps, f"{self.done} steps, and not {self.steps}"
        return 1e6 * (self.stamps[1] - self.stamps[0]) / (self.steps - 1 - WARM_UP)


class Ordinary(Dataset):
    """A data set as people write them."""

    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


class Augmented(Ordinary):
    def __getitem__(self, index):
        x = self.x[index]
        return x + 0.1 * torch.randn_like(x), self.y[index]


class Work:
    """A fresh model, and data whose labels can be learnt. `batch` is that of all ranks together."""

    def __init__(self, net, data, batch=64, rate=1e-3, **loader_options):
        self.model = Timed(net, len(data) // batch)
        self.data, self.batch, self.rate, self.loader_options = data, batch, rate, loader_options

    def loader(self, ranks=1, **options):
        return DataLoader(self.data, self.batch // ranks, **self.loader_options, **options)

    def optimizer(self, model, **options):
        return torch.optim.AdamW(model.parameters(), self.rate, **options)

    def loss(self):
        """On the first batch."""
        collate = self.loader_options.get("collate_fn")
        x, y = next(iter(DataLoader(self.data, self.batch, collate_fn=collate)))
        with torch.no_grad():
            model = Timed(self.model.net, 0).eval()
            device = next(model.parameters()).device
            return cross_entropy(model(x.to(device)), y.to(device)).item()


class Transformer(nn.Module):
    def __init__(self, width=64, layers=2, dropout=0.0):
        super().__init__()
        blocks = (nn.TransformerEncoderLayer(width, 4, 2 * width, dropout, batch_first=True) for _ in range(layers))
        self.embedding, self.layers, self.head = nn.Embedding(100, width), nn.Sequential(*blocks), nn.Linear(width, 10)

    def forward(self, tokens):
        return self.head(self.layers(self.embedding(tokens)).mean(1))


def clusters(samples, shape=(64,)):
    labels = torch.randint(10, (samples,))
    return torch.randn(10, *shape)[labels] + torch.randn(samples, *shape), labels


def mlp(data):
    return Work(nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)), data)


def cnn(steps, layers=2, norms=False, channels=32, side=8, batch=64):
    blocks = []
    for layer in range(layers):
        blocks += [nn.Conv2d(channels if layer else 1, channels, 3, padding=1)]
        blocks += [nn.BatchNorm2d(channels), nn.ReLU()] if norms else [nn.ReLU()]
    net = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(channels * side * side, 10))
    return Work(net, Ordinary(*clusters(steps * batch, (1, side, side))), batch, rate=1e-3 * 8 / side)


def transformer(steps, width=64, layers=2, tokens=32, batch=64, dropout=0.0):
    labels = torch.randint(10, (steps * batch,))
    data = Ordinary(labels[:, None] * 10 + torch.randint(10, (len(labels), tokens)), labels)
    return Work(Transformer(width, layers, dropout), data, batch, rate=1e-3 * 64 / width)


class NextTokens:
    """Wraps a Hugging Face collator, to give inputs and the labels of the next tokens."""

    def __init__(self, collator):
        self.collator = collator

    def __call__(self, samples):
        batch = self.collator(samples)
        return batch["input_ids"][:, :-1].contiguous(), batch["labels"][:, 1:].flatten()


def distilgpt2(steps, batch=4):
    import datasets
    import transformers

    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    texts = [
        f"Step {n} follows step {n - 1}." + " Then the weights move again." * (2 + n % 3) for n in range(steps * batch)
    ]
    data = datasets.Dataset.from_dict({"input_ids": tokenizer(texts)["input_ids"]})
    collate = NextTokens(transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False))
    net = transformers.AutoModelForCausalLM.from_pretrained(name, use_kernels=False).train()
    return Work(net, data, batch, rate=5e-5, collate_fn=collate, num_workers=2)


WORKLOADS = {
    "mlp": lambda: mlp(Ordinary(*clusters(400 * 64))),
    "augmented": lambda: mlp(Augmented(*clusters(400 * 64))),
    "tensors": lambda: mlp(TensorDataset(*clusters(400 * 64))),
    "constrained": lambda: mlp(Ordinary(*clusters(400 * 64))),
    "cnn": lambda: cnn(60),
    "constrained-cnn": lambda: cnn(60),
    "batchnorm": lambda: cnn(40, layers=10, norms=True),
    "transformer": lambda: transformer(30),
    "distilgpt2": lambda: distilgpt2(11),
    # For GPUs.
    "large-cnn": lambda: cnn(40, layers=10, norms=True, channels=128, side=32, batch=256),
    "large-transformer": lambda: transformer(40, width=1024, layers=8, tokens=256),
}


def build(name):
    torch.manual_seed(0)
    return WORKLOADS[name]()
