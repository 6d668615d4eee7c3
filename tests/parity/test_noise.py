"""`exact_noise=True`: the same weights however a batch is cut up, or a warning with the user's line."""

import copy
import inspect
import itertools
import random
import warnings

import numpy as np
import pytest
import torch
from kit import STRATEGIES, BySGD, assert_same, loader, note, notes, pairs, plain, trainer
from torch import distributions, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import instep
from instep.strategies import FSDP, Strategy

pytestmark = pytest.mark.filterwarnings("error:exact_noise")


def fitted(model, where="single", data=None, **options):
    model = copy.deepcopy(model)
    trainer(where, exact_noise=True, **options).fit(model, loader() if data is None else data)
    return model


def compiled(backend="aot_eager", **options):
    torch._dynamo.reset()
    return Strategy(compile={"backend": backend, **options})


def layers(h):
    images = h.view(-1, 3, 2, 1)
    parts = [F.dropout(h, 0.3), F.alpha_dropout(h, 0.2, True), torch.dropout(h, 0.3, True), F.rrelu(h, training=True)]
    parts += [F.dropout1d(images[..., 0], 0.3), F.dropout2d(images, 0.3), F.dropout3d(images[..., None], 0.3)]
    parts += [F.feature_alpha_dropout(images, 0.3, True), F.dropout(h * 1, 0.3, inplace=True), F.gumbel_softmax(h)]
    return sum(own.flatten(1) for own in parts)


def numbers(h):
    n, new = len(h), torch.empty_like
    parts = [torch.rand(n, 1), torch.randn(size=(n, 6)), torch.randint(5, (n, 1)), torch.randint(2, 9, size=h.shape)]
    parts += [torch.rand_like(h), torch.randn_like(h), torch.randint_like(h, 4), torch.bernoulli(h.sigmoid())]
    parts += [torch.normal(h, 0.5), torch.normal(h, h.exp()), torch.normal(1.0, 2.0, (n, 6)), h.sigmoid().bernoulli()]
    parts += [new(h).uniform_(-1, 2), new(h).normal_(std=2), new(h).random_(1, 5), new(h).exponential_(2.0)]
    parts += [h.new_empty(n, 1).bernoulli_(0.7), torch.multinomial(h.softmax(1), 1), torch.randn(3, n, 6).mean(0)]
    parts += [
        torch.randn(6),
        torch.rand(()),
        torch.randperm(6),
        torch.tensor(0).random_() % 3,
        torch.randn(7, 6).sum(0),
        torch.randn(4, 6).sum(0),
    ]
    return h * (1 + 0.05 * sum(parts))


def others(h):
    parts = [distributions.Normal(h, 0.3).rsample(), distributions.Beta(h.exp(), 2.0).rsample(), torch.poisson(h.exp())]
    parts += [distributions.Beta(0.4, 0.4).sample(), distributions.Categorical(logits=h).sample((3,)).sum(0)[:, None]]
    parts += [np.random.beta(0.4, 0.4), random.random(), nn.init.normal_(torch.empty_like(h))]
    return h * (1 + 0.05 * sum(parts))


def folded(h):
    """The samples in other axes than the first, and folded into one with others."""
    views = F.dropout(torch.cat([h, h * 2]), 0.3).view(2, -1, 6).mean(0)
    return views + F.dropout(h.T, 0.3).T + F.dropout(h.reshape(-1, 2), 0.3).view(-1, 6)


class Noisy(BySGD):
    def __init__(self, *kinds):
        super().__init__()
        self.kinds = kinds or (layers, numbers, folded)

    def forward(self, x):
        h = self.net[:2](x)
        for kind in self.kinds:
            h = kind(h).tanh()
        return self.net[2](h)


@pytest.mark.parametrize("strategy", [*STRATEGIES, "fsdp_blocks"])
def test_noise_is_the_same_under_every_strategy_with_micro_batches_and_accumulation(strategy):
    model = Noisy(folded, lambda h: h + torch.randn_like(h)) if strategy == "compiled_ddp" else Noisy(*EVERY_KIND)
    expected = fitted(model, data=loader(29, 14))
    assert_same(fitted(model, strategy, accumulate_grad_batches=2, micro_batch_size=2), expected)


EVERY_KIND = (layers, numbers, others, folded)


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_a_compiled_step_is_one_graph_with_the_eager_noise(backend):
    model, data = (Noisy(layers, numbers), loader(12)) if backend == "eager" else (Noisy(folded), loader(14))
    assert_same(fitted(model, compiled(backend, fullgraph=True), data, replicas=1), fitted(model, data=data))


class Text(instep.Module):
    """Attention with the samples second, a loop over the padded length, layer drop, and checkpointing."""

    def __init__(self, wrap=lambda layer, *args: layer(*args), loops=True):
        super().__init__()
        self.wrap, self.loops = wrap, loops
        self.embedding, self.head, self.drop = nn.Embedding(9, 4), nn.Linear(4, 1), nn.Dropout(0.2)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(4, 2, 8, 0.2) for _ in range(2))
        self.attention, self.rnn = nn.MultiheadAttention(4, 2, 0.2), nn.LSTM(4, 4, 2, dropout=0.2)
        self.double()

    def forward(self, tokens):
        x, padding = self.drop(self.embedding(tokens)).transpose(0, 1), tokens == 0
        for layer in self.layers:
            if not self.loops or torch.rand(()) > 0.3:
                x = self.wrap(layer, x, None, padding)
        x = x + self.attention(x, x, x, padding)[0]
        if not self.loops:
            return self.head(x[0])
        x, state = self.rnn(F.dropout(x.flatten(0, 1), 0.1).view(x.shape))[0], 0
        for step, absent in zip(x, padding.T, strict=True):
            state = state + self.drop(step) * ~absent[:, None]
        return self.head(self.drop(state))

    def training_step(self, batch, batch_idx):
        return (self(batch) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def texts(batch=8, count=25):
    data = [torch.arange(2 + i * 5 % 7) * (i + 1) % 8 + 1 for i in range(count)]
    return DataLoader(data, batch, collate_fn=lambda own: nn.utils.rnn.pad_sequence(own, batch_first=True))


def recomputed(reentrant):
    return lambda layer, *args: checkpoint(layer, *args, use_reentrant=reentrant)


@pytest.mark.parametrize(
    ("where", "options"),
    [(3, {}), ("dp", {}), (FSDP(["TransformerEncoderLayer"]), {}), (1, {"accumulate_grad_batches": 2})],
)
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_each_share_may_have_its_own_padding_and_recompute_its_activations(where, options):
    model = Text()
    expected, data = fitted(model, data=texts()), texts(4 if options else 8)
    for reentrant in (False, True) if where in (1, "dp") else (False,):
        model.wrap = recomputed(reentrant)
        assert_same(fitted(model, where, data, **options), expected)


@pytest.mark.parametrize("where", ["ddp", FSDP(["TransformerEncoderLayer"])])
def test_a_batch_that_has_time_first_is_probed_through_its_loader(where):
    class TimeFirst(Text):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch.T, batch_idx)

    data = DataLoader(texts().dataset, 8, collate_fn=nn.utils.rnn.pad_sequence)  # the longest has 8 tokens too
    assert_same(fitted(model := TimeFirst(), where, data), fitted(model, data=data))


def test_compiled_attention_recomputes_its_activations():
    model = Text(loops=False)
    model.layers = model.layers[:1]
    expected, model.wrap = fitted(model, data=texts(count=8)), recomputed(False)
    assert_same(fitted(model, compiled(fullgraph=True), texts(count=8), replicas=1), expected)


def test_loops_and_graph_breaks_in_a_compiled_step():
    def looping(h):
        for _ in range(2):
            h = h + F.dropout(h, 0.3)
        torch._dynamo.graph_break()
        for _ in range(2):
            h = inner(h)
            torch._dynamo.graph_break()
        return h

    def inner(h):
        torch.randn(3)  # unused, so a compiler drops it
        return h * torch.rand(len(h), 1)

    model = Noisy(looping)
    assert_same(fitted(model, compiled(), loader(14), replicas=1), fitted(model, data=loader(14)))


@pytest.mark.parametrize("strategy", ["dp", "ddp", "fsdp_blocks"])
def test_evaluation_and_prediction(strategy):
    def results(where, batch, **options):
        own = trainer(where, exact_noise=True, **options)
        predictions = torch.cat(own.predict(model, loader()))
        return own.validate(model, loader(29, batch), verbose=False)[0]["val/loss"], predictions

    model = Noisy(layers, folded)
    torch.testing.assert_close(results(strategy, 9, micro_batch_size=3), results("single", 7), rtol=0, atol=1e-12)


def test_manual_optimisation_is_probed_without_a_step():
    class Manual(Noisy):
        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizers().step()
            self.lr_schedulers().step()

    class Scheduled(Noisy):
        def configure_optimizers(self):
            own = BySGD.configure_optimizers(self)
            return [own], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(own, 0.7), "interval": "step"}]

    Manual.configure_optimizers = Scheduled.configure_optimizers
    model, manual = Scheduled(lambda h: checkpoint(layers, h, use_reentrant=False)), Manual()
    manual.kinds, manual.automatic_optimization = model.kinds, False
    manual.load_state_dict(model.state_dict())
    assert_same(fitted(manual, 2), fitted(model))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp_blocks"])
def test_a_draw_that_appears_later_is_checked_then_and_the_probes_leave_no_trace(strategy):
    class Later(Noisy):
        def training_step(self, batch, batch_idx):
            self.seen.append(batch_idx)
            self.kinds = (layers, numbers)[: min(batch_idx, 1)]
            return self.loss(batch) + self.global_mean(F.dropout(batch[0] * self(batch[0]), 0.5)).square().sum()

    model = Later()
    model.seen = []
    assert (one := fitted(model)).seen == [0, 1, 2, 3, 4]
    assert_same(fitted(model, strategy, loader(28)), fitted(model, data=loader(28)))
    assert one.kinds == (layers,)


@pytest.mark.parametrize("where", ["dp", 3])
def test_noise_after_a_gather_and_a_seed_that_the_step_sets(where):
    class Gathering(BySGD):
        def training_step(self, batch, batch_idx):
            rows = F.dropout(self.all_gather(F.dropout(self.net[0](batch[0]), 0.2), sync_grads=True), 0.2)
            rows = rows + np.random.rand() * rows[torch.randperm(len(rows))]
            with torch.random.fork_rng():
                torch.manual_seed(5)
                fixed = torch.rand(6)
            note("fixed", fixed.tolist())
            return (rows * fixed).square().mean() + (self(batch[0]) * torch.rand(len(batch[0]), 1)).mean()

    assert_same(fitted(model := Gathering(), where, micro_batch_size=2), fitted(model))
    assert len(set(map(tuple, notes("fixed")))) == 1


@torch.jit.script
def scripted(h):
    return h + torch.randn_like(h)


HELD = np.random.default_rng(0)
UNTIED = {
    "no fixed multiple": lambda h: h + F.dropout(h[h > 0], 0.5).sum(),
    "in a loop over them": lambda h: torch.stack([row + torch.randn(6) for row in h]),
    "an order that cannot be seen": lambda h: h + torch.randn(2 * len(h), 3).view(-1, 6),
    "not in the order of the batch": lambda h: F.dropout(h.flip(0), 0.5).flip(0),
    "among the samples of one share": lambda h: h + h[torch.randperm(len(h))],
    "numpy .* Draw it with torch": lambda h: h + torch.from_numpy(np.random.rand(len(h), 1)),
    "that generator is yours": lambda h: h + torch.rand(len(h), 1, generator=torch.Generator().manual_seed(0)),
    "in the backward": lambda h: (h.register_hook(lambda g: g + torch.randn_like(g)), h)[1],
    "`.*HELD` .* Draw it with torch": lambda h: h + torch.from_numpy(HELD.random((len(h), 1))),
    "TorchScript": lambda h: scripted(h),
    "fails on a smaller batch .RuntimeError": lambda h: F.dropout(h.view(7, 6), 0.5),
}


@pytest.mark.parametrize("problem", UNTIED)
def test_a_draw_that_cannot_be_tied_to_samples_is_named_once_with_its_line(problem):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fitted(Noisy(UNTIED[problem]), data=loader(28))
    (message,) = (str(own.message) for own in caught)
    assert f"test_noise.py:{inspect.getsourcelines(UNTIED[problem])[1]} in <" in message
    with pytest.warns(UserWarning, match=problem):
        warnings.warn(message, stacklevel=1)


@pytest.mark.parametrize("selected", [0, 3])
def test_a_mask_is_found_whichever_of_the_probed_samples_it_selects(selected):
    class Masked(BySGD):
        def loss(self, batch):
            return self(batch[0]).mean() + F.dropout(self(batch[0])[batch[1] == selected], 0.5).sum()

    with pytest.warns(UserWarning, match="no fixed multiple"):
        fitted(Masked(), data=DataLoader([(torch.ones(4) * i, i) for i in range(4)], 4))


def test_a_probe_uses_up_no_iterator_of_the_steps():
    class Second(BySGD):
        def on_train_start(self):
            self.second, self.more = iter(loader(40, 4)), {"numbers": itertools.count()}

        def loss(self, batch):
            return super().loss(batch) + super().loss(next(self.second)) * next(self.more["numbers"])

    trainer().fit(expected := copy.deepcopy(model := Second()), loader())
    assert_same(model := fitted(model), expected, 0)
    assert type(model.second) is type(expected.second)


@pytest.mark.parametrize(("where", "options"), [(2, {}), (1, {"micro_batch_size": 1})])
def test_a_gathered_axis_is_not_confused_with_a_padded_one_and_code_may_branch_on_the_grad_mode(where, options):
    class Gathering(Text):
        def encode(self, tokens):
            x = self.embedding(tokens)
            x = F.dropout(x.flatten(0, 1), 0.3).view(x.shape) if torch.is_grad_enabled() else self.other_way(x)
            return (x * (tokens > 0)[..., None]).sum(1)

        def other_way(self, x):
            return F.dropout(x.flatten(0, 1), 0.3).view(x.shape)

        def training_step(self, batch, batch_idx):
            rows = self.all_gather(self.encode(batch), sync_grads=True)
            return F.dropout(torch.cat([rows, rows * 2]), 0.2).square().mean()

    rows = [torch.arange(i, i + length) % 8 + 1 for i, length in enumerate((2, 2, 2, 2, 4, 3, 4, 2))]
    data = DataLoader(rows, 4, collate_fn=texts().collate_fn)
    assert_same(fitted(model := Gathering(), where, data, **options), fitted(model, data=data))


def test_a_late_draw_whose_size_misleads_is_named_and_then_exact():
    class Late(Noisy):
        def on_train_batch_start(self, batch, batch_idx):
            self.kinds = [lambda h: h * torch.rand(6)] * bool(batch_idx)

    with pytest.warns(UserWarning, match="found only afterwards"):
        fitted(Late(), data=loader(18, 6))


def test_it_is_off_by_default_and_a_resume_keeps_it():
    assert_same(fitted(model := BySGD()), plain(model, loader()))
    model, data = Noisy(), DataLoader(pairs(29), 7, shuffle=True)
    expected = fitted(model, data=data, max_epochs=2)
    fitted(model, 3, data, max_steps=3, enable_checkpointing=True)
    (own := trainer("fsdp", max_epochs=2, enable_checkpointing=True)).fit(model, data, ckpt_path="last")
    assert_same(model, expected)
    assert own.exact_noise and not trainer().exact_noise


def test_verify_tells_noise_from_a_real_difference():
    class Summed(Noisy):
        def loss(self, batch):
            return self.errors(batch).sum()

    verdict = trainer("dp").verify(Noisy(layers), loader())
    assert verdict.but_for_noise and not verdict and "verdict: the same, but for noise" in str(verdict)
    assert str(trainer("dp", exact_noise=True).verify(Noisy(layers), loader())).endswith("verdict: the same")
    verdict = trainer("dp").verify(Summed(layers), loader())
    assert not verdict.but_for_noise and verdict.causes == [
        "the loss is a sum over samples, not a mean. Return the mean."
    ]
    with pytest.warns(UserWarning, match="cannot be tied"):
        verdict = trainer("ddp").verify(Noisy(UNTIED["in a loop over them"]), loader())
    assert not verdict and "in a loop over them" in verdict.causes[0]
