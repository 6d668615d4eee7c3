"""The private names of torch and torchmetrics that instep relies on. test_lightning.py covers Lightning's."""

import pickle

import pytest
import torch
import torchmetrics
from torch import nn

from instep.metrics import torchmetrics_compat as metrics
from instep.strategies import compile_compat, torch_compat

pytestmark = pytest.mark.contract


def test_the_finite_check_flags_without_changing_values():
    for value, expected in [(1.5, 0), (torch.inf, 1), (torch.nan, 1)]:
        tensors, flag = [torch.tensor([0.1]), torch.tensor([value], dtype=torch.float64)], torch.zeros(1)
        torch_compat.flag_nonfinite(tensors, flag)
        assert (flag.item(), tensors[0].item()) == (expected, torch.tensor(0.1).item())


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_the_bare_fused_step_is_torchs_step_bit_for_bit_and_gives_way_to_hooks(kind):
    ours, theirs = (kind([nn.Parameter(torch.ones(5))], weight_decay=0.1, fused=True) for _ in range(2))
    taken = []
    for gradient in torch.randn(3, 5):
        for optimizer in (ours, theirs):
            optimizer.param_groups[0]["params"][0].grad = gradient
        taken.append(torch_compat.fused_adam_step(ours) or ours.step())
        theirs.step()
    assert taken == [None, True, True]
    assert torch.equal(ours.param_groups[0]["params"][0], theirs.param_groups[0]["params"][0])
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"], rtol=0, atol=0)
    ours.register_step_post_hook(lambda *_: None)
    assert not torch_compat.fused_adam_step(ours)


def test_a_hollow_copy_shares_no_tables():
    module = nn.Sequential(nn.BatchNorm1d(2))
    for original in (module, module[0]):
        copy = torch_compat.hollow_copy(original)
        for table in (torch_compat.own_parameters, torch_compat.own_buffers, torch_compat.own_children):
            assert table(copy) is not table(original)
    assert isinstance(module[0], torch_compat.BatchNorm)


def test_a_tensor_hands_pickle_a_storage_that_we_can_take_apart_and_rebuild():
    rebuild, (storage, *rest) = torch.arange(3.0).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    assert rebuild(torch_compat.typed_storage(*torch_compat.storage_of(storage)), *rest).tolist() == [0, 1, 2]


def test_compiling_is_announced_and_recompiles_are_explained():
    def double(x, word):
        return x * len(word)

    events, compiled = [], torch.compile(double, backend="eager")
    with compile_compat.while_compiling(lambda: events.append("start"), lambda: events.append("end")):
        for word in ("a", "a", "bb"):
            compiled(torch.ones(1), word)
    assert events == ["start", "end"] * 2
    assert "word" in compile_compat.recompile_reasons()[double.__code__][0]
    module = nn.Linear(1, 1)
    assert compile_compat.uncompiled(torch.compile(module)) is module


@pytest.mark.parametrize(
    "kind", [torchmetrics.MeanSquaredError, torchmetrics.SpearmanCorrCoef, torchmetrics.PearsonCorrCoef]
)
def test_merged_metric_states_give_the_value_of_all_samples(kind):
    x, y = torch.randn(2, 9)
    whole, parts = kind(), [kind(), kind(), kind()]
    parts[0].update(x[:4], y[:4])
    assert parts[2](x[4:], y[4:]) is metrics.batch_value(parts[2])
    metrics.load_state(whole, metrics.merged(whole, [metrics.state_of(part) for part in parts]))
    torch.testing.assert_close(whole.compute(), kind()(x, y))
