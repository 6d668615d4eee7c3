"""Choosing strategies, the parity check, and plugins. What needs distinct devices is in ../devices."""

import pytest
from kit import STRATEGIES, trainer
from plugin.my_strategies import ParameterServer

import instep
from instep.strategies import DDP, CompiledDDP, Strategy
from instep.testing import check_strategy


@pytest.mark.parametrize("strategy", [*STRATEGIES, ParameterServer()])
def test_the_parity_check_passes(strategy):
    assert check_strategy(CompiledDDP(backend="aot_eager") if strategy == "compiled_ddp" else strategy) < 1e-10


def test_the_parity_check_catches_a_plugin_that_changes_the_numbers():
    class Summing(DDP):
        def synchronize(self, wrapped, backward, control):
            control = super().synchronize(wrapped, backward, control)
            next(wrapped.parameters()).grad.mul_(2)
            return control

    with pytest.raises(instep.DivergenceError, match=r"Under Summing, `first.weight` in a plain fit is off by"):
        check_strategy(Summing())


def test_a_plugin_is_selected_by_config():
    overrides = ["+strategy._target_=plugin.my_strategies.ParameterServer", "trainer.devices=2", "trainer.max_epochs=2"]
    result = instep.run(instep.compose(overrides))
    assert type(result.trainer.strategy) is ParameterServer
    assert result.metrics["val/accuracy"] > 0.8


def test_auto_and_lightnings_names():
    assert type(trainer("auto", devices=1).strategy) is Strategy
    for name in ("auto", "DDP", "ddp_spawn", "ddp_notebook", "ddp_find_unused_parameters_true"):
        assert type(trainer(name).strategy) is DDP


def test_compile_takes_a_flag_a_mode_or_options():
    assert CompiledDDP(compile=True, dynamic=True).compile == {"dynamic": True}
    assert DDP(compile="max-autotune").compile == {"mode": "max-autotune"}
    with pytest.warns(UserWarning, match="counts as True. Did you mean `max-autotune`"):
        assert DDP(compile="max_autotune").compile == {}
