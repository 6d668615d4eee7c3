"""Figures stay readable."""

import pytest

from instep.metrics.figures import Curves, draw


@pytest.mark.parametrize("entry", ["a", "uncommon", "a group whose name is as long as a whole sentence might be"])
def test_long_names_leave_each_panel_its_room(entry):
    names = [f"train/group_loss/{kind}[{entry}]_{by}" for kind in ("value", "multiplier") for by in ("step", "epoch")]
    figure = draw({"run": Curves(dict.fromkeys(names, ([0, 1], [0.0, 1.0])), {})}, [], "curves.png")
    left, right = (own.get_tightbbox() for own in figure.axes)
    assert 0 <= left.x0 < left.x1 <= right.x0 < right.x1 <= figure.bbox.x1
    assert all(own.get_position().width > 0.35 for own in figure.axes)
