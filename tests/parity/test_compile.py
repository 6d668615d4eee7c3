"""The whole step is compiled, in few graphs, with eager's numbers."""

import copy

import pytest
import torch
from kit import BySGD, assert_matches_plain, assert_same, loader, note, notes, pairs, trainer
from models import Deep

import instep
from instep.strategies import DDP, FSDP, CompiledDDP, DataParallel, ModelParallelDDP, Strategy


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def counting(graph, inputs):
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        note("graphs", torch.is_grad_enabled())
    return graph


class Logging(BySGD):
    def on_train_batch_start(self, batch, batch_idx):
        self.temperature = 1 / (2 + batch_idx)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log_dict({"loss": loss, "temperature": self.temperature})
        return loss


def test_logging_a_tensor_and_a_changing_float_breaks_no_graph_and_gives_eagers_values():
    model, trainers = Logging(), []
    for strategy in ("single", CompiledDDP(backend=counting, fullgraph=True)):
        trainers.append(trainer(strategy, log_every_n_steps=1))
        trainers[-1].fit(copy.deepcopy(model), loader(160, 8))
    for name in ("loss", "temperature"):
        assert len(trainers[0].history[name].values) == 20
        assert trainers[1].history[name].values == pytest.approx(trainers[0].history[name].values, abs=1e-12)
    assert 1 <= len(notes("graphs")) <= 2


def test_a_short_last_batch_compiles_at_most_two_training_graphs_and_evaluation_is_compiled_too():
    class Indexed(BySGD):
        def training_step(self, batch, batch_idx):
            self.log("index", batch_idx)
            return self.loss(batch)

    model, own = Indexed(), trainer(CompiledDDP(backend=counting, fullgraph=True), max_epochs=2)
    assert_matches_plain(model, own, loader(36, 8), epochs=2)
    assert notes("graphs") == [True, True]
    own.validate(model, loader(8, 8))
    own.predict(model, loader(8, 8))
    assert notes("graphs") == [True, True, False, False]


@pytest.mark.parametrize("kind", [Strategy, DDP, ModelParallelDDP, FSDP])
def test_any_strategy_takes_compile(kind):
    devices = {Strategy: 1, ModelParallelDDP: 4}.get(kind, 2)
    assert_matches_plain(BySGD(), trainer(kind(compile={"backend": counting}), devices=devices), loader(16, 8))
    assert notes("graphs") == [True]


def test_compile_is_refused_with_the_reason():
    with pytest.raises(instep.ConfigError, match="several threads"):
        DataParallel(compile=True)
    with pytest.raises(instep.ConfigError, match="Did you mean `mode`"):
        CompiledDDP(mod="reduce-overhead")


def test_runaway_recompiling_gets_a_warning_with_its_reason():
    class Changing(BySGD):
        def on_train_batch_start(self, batch, batch_idx):
            self.tag = "x" * batch_idx

        def training_step(self, batch, batch_idx):
            return self.loss(batch) * len(self.tag)

    with pytest.warns(UserWarning, match=r"`training_step` keeps being compiled again.*tag") as caught:
        trainer(Strategy(compile={"backend": "eager"}), devices=1).fit(Changing(), loader(32, 4))
    assert sum("compiled again" in str(own.message) for own in caught) == 1  # on Python 3.13.0 torch warns too


def test_the_real_inductor_backend_with_reduce_overhead():
    model, own = BySGD(), trainer(CompiledDDP(mode="reduce-overhead", fullgraph=True))
    assert_matches_plain(model, own, loader(16, 8))
    torch.testing.assert_close(torch.cat(own.predict(model, loader(16, 4))), model(pairs(16).tensors[0]).detach())


@pytest.mark.parametrize("accumulate", [1, 2])
def test_constraints_and_batch_norm_compile_to_one_graph_that_ddp_cuts_at_its_buckets(accumulate, recwarn):
    options = {"sync_batchnorm": True, "accumulate_grad_batches": accumulate}
    trainer(**options).fit(expected := copy.deepcopy(model := Deep()), loader(30, 8))
    backend = "inductor" if accumulate == 1 else "aot_eager"
    trainer(DDP(bucket_cap_mb=1, compile={"backend": backend, "fullgraph": True}), **options).fit(model, loader(30, 8))
    assert_same(model, expected)
    assert not [own for own in recwarn if "could not cut" in str(own.message)]


def test_a_step_that_torch_cannot_cut_runs_whole_with_a_warning():
    def picky(graph, inputs):
        if sum("linear" in str(node.target) for node in graph.graph.nodes) < 4:
            raise NotImplementedError("no pieces")
        return graph

    trainer().fit(expected := copy.deepcopy(model := Deep()), loader(16, 8))
    with pytest.warns(UserWarning, match=r"could not cut the compiled step at DDP's buckets \(no pieces"):
        trainer(DDP(compile={"backend": picky}), sync_batchnorm=True).fit(model, loader(16, 8))
    assert_same(model, expected)


def test_a_compiled_step_calls_the_scripts_code_in_the_ranks():
    script = {"__name__": "__main__", "torch": torch, "BySGD": BySGD, "SCALE": 3.0}
    source = "class Mine(BySGD):\n def loss(self, batch): return SCALE * torch.tanh(self.errors(batch)).mean()"
    exec(source, script)
    assert_matches_plain(script["Mine"](), trainer("compiled_ddp"), loader(16, 8))


def test_a_changing_float_in_a_model_of_several_buckets_is_not_compiled_for_each_value():
    class Annealed(Deep):
        def on_train_batch_start(self, batch, batch_idx):
            self.beta = 0.01 * 1.1**batch_idx

        def training_step(self, batch, batch_idx):
            return self.beta * self.loss(batch)

    trainer().fit(expected := copy.deepcopy(model := Annealed()), loader(48, 4))
    strategy = DDP(compile={"backend": "aot_eager", "fullgraph": True})
    with pytest.warns(UserWarning, match="a Python float changes between steps"):
        trainer(strategy, sync_batchnorm=True).fit(model, loader(48, 4))
    assert_same(model, expected)
