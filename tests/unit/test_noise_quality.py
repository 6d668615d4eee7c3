"""Keyed noise has torch's distributions, and no pattern. A statistic may be 4.5 standard errors from its mean."""

import itertools

import pytest
import torch
from kit import BySGD, loader, trainer
from scipy import stats
from torch import nn
from torch.nn import functional as F

LIMIT = 4.5
SAMPLES = 32


def drawn(draw, steps=1, **options):
    """What `draw` gives for a column of ones in each step."""

    class Drawing(BySGD):
        def training_step(self, batch, batch_idx):
            return {"loss": self.loss(batch), "noise": draw(torch.ones_like(batch[1]))}

        def on_train_batch_end(self, outputs, *_):
            found.append(outputs["noise"])

    found = []
    trainer(exact_noise=True, **options).fit(Drawing(), loader(SAMPLES * steps, SAMPLES))
    return found


@pytest.mark.parametrize(
    "standard",
    [
        lambda x: F.dropout(x, 0.5) - 1,
        lambda x: (F.dropout(x, 0.1) - 1) * 3,
        lambda x: torch.randn_like(x, dtype=torch.float32),
        lambda x: torch.randn_like(x),
        lambda x: (torch.rand_like(x, dtype=torch.float32) - 0.5) * 12**0.5,
        lambda x: torch.randint_like(x, 2) * 2 - 1,
    ],
)
def test_noise_is_independent_between_steps_layers_samples_and_neighbours(standard):
    def layers(ones):
        return torch.stack([standard(ones[..., None].expand(-1, 48, 64)) for _ in range(3)], 1)

    noise = torch.stack(drawn(layers, steps=4)).double()
    scale, axes = noise.numel() ** 0.5, range(noise.ndim)
    scores = [noise.mean(), (noise.square().mean() - 1) / (noise.square().std() + 1e-9)]
    scores += [(noise * noise.roll(1, axis)).mean() for axis in axes]
    scores += [(noise * noise.roll(lag, axis)).mean() for axis in (1, 3, 4) for lag in (2, 3, 7)]
    for one, two in itertools.combinations(axes, 2):  # four corners, which a hash of sums or XORs would tie together
        scores.append((noise * noise.roll(1, one) * noise.roll(1, two) * noise.roll((1, 1), (one, two))).mean())
    assert max(abs(own * scale) for own in scores) < LIMIT
    rows = noise[0, :, 0].flatten(0, 1)  # no two rows are more alike than chance has them
    products = (rows @ rows.T / 8).triu(1)
    assert abs(products.square().sum() / (len(rows) * (len(rows) - 1) / 2) - 1) < 0.03


def test_another_seed_and_another_epoch_give_other_noise():
    first, second = drawn(torch.randn_like, max_epochs=2)
    assert first.equal(drawn(torch.randn_like)[0])
    assert len(torch.cat([first, second, drawn(torch.randn_like, seed=1)[0]]).unique()) == 3 * SAMPLES


DRAWS = {
    "rand": lambda x: torch.rand_like(x),
    "bfloat16": lambda x: torch.rand_like(x, dtype=torch.bfloat16),
    "normal": lambda x: torch.normal(x, 2 * x),
    "complex": lambda x: torch.randn_like(x, dtype=torch.complex64).imag,
    "randint": lambda x: torch.randint(-3, 4, x.shape),
    "bernoulli": lambda x: torch.bernoulli(x * 0.2),
    "uniform_": lambda x: x.uniform_(-2, 5),
    "exponential_": lambda x: x.exponential_(3.0),
    "cauchy_": lambda x: x.cauchy_(1, 2),
    "log_normal_": lambda x: x.log_normal_(),
    "geometric_": lambda x: x.geometric_(0.3),
    "multinomial": lambda x: torch.multinomial(x[:, :5].cumsum(1), 500, replacement=True),
    "categorical": lambda x: torch.multinomial(x.view(-1, 5).cumsum(1) + x.new_ones(()), 2)[:, 1],
    "gamma": lambda x: torch.distributions.Gamma(x * 2, 1).sample(),
    "poisson": lambda x: torch.poisson(x * 3),
    "gumbel": lambda x: F.gumbel_softmax(x.view(len(x), -1, 5).cumsum(2))[..., 3],
    "alpha dropout": lambda x: F.alpha_dropout(x, 0.3, True).round(decimals=9),
    "channels": lambda x: F.dropout2d(x[..., None, None].expand(-1, -1, 2, 2), 0.3).mean((2, 3)).round(decimals=9),
    "rrelu": lambda x: F.rrelu(-x, training=True),
}


@pytest.mark.filterwarnings("ignore:exact_noise")
@pytest.mark.parametrize("name", DRAWS)
def test_each_draw_has_the_distribution_and_the_type_of_torchs(name):
    (ours,) = drawn(lambda ones: DRAWS[name](ones.repeat(1, 500)))
    theirs = DRAWS[name](torch.ones(SAMPLES, 500, dtype=torch.float64))
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert stats.ks_2samp(ours.double().flatten(), theirs.double().flatten()).pvalue > 1e-4


def test_written_out_attention_and_recurrent_layers_are_torchs_but_for_the_mask():
    q, k, v = torch.randn(SAMPLES, 4, 5, 3).double(), *torch.randn(2, SAMPLES, 2, 5, 3).double()
    mask, rnn = torch.rand(5, 5) > 0.4, nn.LSTM(3, 4, 3, bidirectional=True, proj_size=2, batch_first=True).double()
    mask[0] = False

    def outputs(n, p):
        options = [{"attn_mask": mask}, {"is_causal": True, "scale": 0.3}, {"attn_mask": mask.double()}]
        found = [
            F.scaled_dot_product_attention(q[:n], k[:n], v[:n], dropout_p=p, enable_gqa=True, **own) for own in options
        ]
        rnn.dropout = p
        return [*found, *torch.utils._pytree.tree_leaves(rnn(q[:n, 0]))]

    torch.testing.assert_close(drawn(lambda ones: outputs(len(ones), 1e-9))[0], outputs(SAMPLES, 0.0))


@pytest.mark.parametrize("factor", [0, -1, float("nan")])
def test_invalid_probabilities_are_refused_as_torch_refuses_them(factor):
    with pytest.raises(RuntimeError, match="`multinomial` needs finite weights"):
        drawn(lambda x: torch.multinomial(x * factor, 1))
    with pytest.raises(RuntimeError, match="`bernoulli` needs probabilities"):
        drawn(lambda x: torch.bernoulli(x * (factor or 2)))
