"""The user's hooks on parameters see the gradient of the whole update, as they do in one plain process.

torch would call them in each backward, with the weighted gradient of one share. That is right only for a linear hook.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from instep.strategies import regions, torch_compat


class ParameterHooks:
    """Keeps the hooks on the parameters of `model` from running inside its context. `run` calls them."""

    def __init__(self, model: nn.Module) -> None:
        self._all = list(model.parameters())
        self.hooked: list[Tensor] = []
        """The parameters that had hooks when the context was last entered."""
        self._registered = -1
        self._held: list[tuple[dict[int, Any], dict[int, Any]]] = []

    def look(self) -> None:
        """Bring `hooked` up to date."""
        if self._registered != RemovableHandle.next_id:  # it counts every hook of the process
            self._registered = RemovableHandle.next_id
            self.hooked = [own for own in self._all if torch_compat.users_hooks(own)]

    def __enter__(self) -> None:
        self.look()
        for parameter in self.hooked:
            for name, hooks in torch_compat.users_hooks(parameter).items():
                table = getattr(parameter, name)
                self._held.append((table, {key: table.pop(key) for key in list(hooks)}))

    def __exit__(self, *_: object) -> None:
        while self._held:
            table, hooks = self._held.pop()
            table.update(hooks)

    def run(self, earlier: dict[Tensor, Tensor] | None = None) -> None:
        """Call the hooks on the current gradients. It is a collective if they are sharded.

        Gradients from `earlier` backwards are added after the tensor hooks, and before the post-accumulate hooks.
        """
        before, after = torch_compat.HOOK_TABLES
        for parameter in self.hooked:
            tables, gradient, old = torch_compat.users_hooks(parameter), parameter.grad, (earlier or {}).get(parameter)
            with torch.no_grad():
                if gradient is not None and before in tables:
                    parameter.grad = _through(list(tables[before].values()), gradient)
                if old is not None:
                    parameter.grad = old if parameter.grad is None else old + parameter.grad
                for hook in list(tables.get(after, {}).values()) if gradient is not None else ():
                    hook(parameter)


def _through(hooks: list[Any], gradient: Tensor) -> Tensor:
    whole = regions.whole_of(gradient) if isinstance(gradient, DTensor) else gradient.clone()
    for hook in hooks:
        result = hook(whole)
        whole = whole if result is None else result
    if isinstance(gradient, DTensor):
        whole = regions.shard_of(whole, gradient)
    return whole if gradient.is_sparse else gradient.copy_(whole)
