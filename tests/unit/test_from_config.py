"""A scheduler from a config gets the length of the run."""

from functools import partial

import pytest
from kit import Regression, Stream, loader, pairs, trainer
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.utils.data import DataLoader

import instep


class Configured(Regression):
    def __init__(self, interval):
        super().__init__()
        self.interval = interval

    def configure_optimizers(self):
        scheduler = {"scheduler": partial(CosineAnnealingLR), "interval": self.interval}
        return instep.optim.configure(self, None, scheduler)


@pytest.mark.parametrize(
    ("interval", "options", "length"),
    [
        ("epoch", {"max_epochs": 3}, 3),
        ("step", {"max_epochs": 3, "accumulate_grad_batches": 2}, 9),
        ("step", {"max_epochs": None, "max_steps": 7}, 7),
        ("epoch", {"max_epochs": None, "max_steps": 7}, 2),
        ("epoch", {"max_epochs": -1, "max_steps": 7, "accumulate_grad_batches": 2}, 3),
    ],
)
def test_the_length_is_in_the_schedulers_own_unit(interval, options, length):
    (own := trainer(**options)).fit(Configured(interval), loader())
    assert own.lr_scheduler_configs[0].scheduler.T_max == length


@pytest.mark.parametrize(("interval", "options"), [("step", {}), ("epoch", {"max_epochs": -1, "max_steps": 3})])
def test_a_run_of_unknown_length_is_refused(interval, options):
    with pytest.raises(instep.ConfigError, match="needs `T_max`, and the length of this run is not known"):
        trainer(**options).fit(Configured(interval), DataLoader(Stream(pairs(8)), 4))
