"""Lets `isinstance(trainer.strategy, DDPStrategy)` and its kin give the answer that they give under Lightning."""

import importlib

from instep.strategies import DDP, FSDP, Strategy


class SingleDevice(Strategy):
    """The single-device strategy, as a subclass, so that only it counts as Lightning's SingleDeviceStrategy."""

    name = Strategy.name


def recognisable(strategy: Strategy, package: str) -> Strategy:
    """`strategy`, or an equivalent, registered as an instance of the matching class of Lightning's `package`."""
    theirs = importlib.import_module(f"{package}.strategies")
    theirs.SingleDeviceStrategy.register(SingleDevice)
    theirs.DDPStrategy.register(DDP)
    theirs.FSDPStrategy.register(FSDP)
    return SingleDevice() if type(strategy) is Strategy and strategy.compile is None else strategy
