"""Gathers the weights of linear layers and convolutions in bf16, since bf16-mixed autocast rounds them anyway."""

import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from instep.strategies import torch_compat

_ROUNDING = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def rounding_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The layers of `model` whose parameters autocast rounds at every use. Embeddings and norms keep float32."""
    if any(own.requires_grad and own.dtype != torch.float32 for own in model.parameters()):
        return {}
    uses = Counter(own for _, own in model.named_parameters(remove_duplicate=False))
    forwards = {kind.forward for kind in _ROUNDING}
    return {
        name: layer
        for name, layer in model.named_modules()
        if type(layer).forward in forwards or type(layer).__name__ == "Conv1D"  # GPT-2's linear layer
        if (own := dict(layer.named_parameters(recurse=False))) and own.keys() <= {"weight", "bias"}
        if all(uses[parameter] == 1 and parameter.dtype == torch.float32 for parameter in own.values())
    }


class Converted:
    """Has the forward of `module` run on what `convert` makes of its own parameters, whenever `wanted` says so."""

    def __init__(self, module: nn.Module, convert: Callable[[Tensor], Tensor], wanted: Callable[[], bool]) -> None:
        self._convert, self._wanted = convert, wanted
        self._held: dict[str, Tensor] = {}
        self.handles = [
            module.register_forward_pre_hook(self._enter),
            module.register_forward_hook(self._leave, prepend=True, always_call=True),
        ]

    def _enter(self, module: nn.Module, args: Any) -> None:
        if self._wanted():
            table = torch_compat.own_parameters(module)
            self._held = {name: own for name, own in table.items() if own is not None}
            table.update({name: self._convert(own) for name, own in self._held.items()})

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._held:
            torch_compat.own_parameters(module).update(self._held)
            self._held = {}


def widen_outside_autocast(name: str, layer: nn.Module, device_type: str, named: list[str]) -> None:
    """Make `layer` cast its weights to float32 whenever autocast is off on `device_type`.

    The first layer to do so warns, and adds its `name` to the shared list `named`.
    """

    def wanted() -> bool:
        if torch.is_autocast_enabled(device_type):
            return False
        if not named and not torch.compiler.is_compiling():
            named.append(name)
            warnings.warn(
                f"`{name}` runs outside autocast, with weights that FSDP has gathered in bf16. So they are rounded "
                "there too. In a hook, `with trainer.whole_model():` gives the exact ones.",
                stacklevel=1,
            )
        return True

    Converted(layer, Tensor.float, wanted)
