"""Each program gives a plain loop's result without a word, or names what it cannot do."""

import warnings

import pytest
import torch
from kit import assert_same, trainer
from programs import PROGRAMS, by_hand

import instep

PAIRS = [(program, where) for program in PROGRAMS for where in ("single", "dp", "ddp", "fsdp", *program.also)]


@pytest.mark.parametrize(("program", "where"), PAIRS, ids=[f"{own.__name__}-{where}" for own, where in PAIRS])
def test_right_or_loud(program, where):
    expected, model = by_hand(program(), epochs=2), program()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            trainer(where, max_epochs=2).fit(model)
        except instep.ConfigError as error:
            if where not in program.loud:
                raise
            warnings.warn(str(error), stacklevel=1)
    said = [str(own.message) for own in caught if "instep" in own.filename or own.filename == __file__]
    if where in program.loud:
        assert any(program.loud[where] in text for text in said), said
    else:
        assert_same(model, expected)
        torch.testing.assert_close(model.outcome(), expected.outcome(), rtol=0, atol=1e-10)
        assert not said
