"""A strategy plugin, as a user would write it in a package of their own."""

import torch

from instep.strategies import Strategy


class ParameterServer(Strategy):
    """Rank 0 averages the gradients, and sends the result back."""

    multiprocess = True

    def synchronize(self, wrapped, backward, control):
        backward()
        parameters = list(wrapped.parameters())
        everyone = self.world.gather([control, *(parameter.grad for parameter in parameters)])
        means = None
        if self.world.rank == 0:
            present = [[value for value in column if value is not None] for column in zip(*everyone, strict=True)]
            means = [torch.stack(own).sum(0) / self.world.size if own else None for own in present]
        control, *gradients = self.world.broadcast(means)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        return control
