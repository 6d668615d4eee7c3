"""Importing this registers the devices sim:0..3."""

import contextlib
import types
import warnings

import torch

from . import library

LOW_PRECISION = ["linear", "matmul", "mm", "bmm", "addmm", "conv1d", "conv2d", "conv3d"]
FULL_PRECISION = ["layer_norm", "mse_loss", "nll_loss", "cross_entropy_loss"]


def _index(device):
    return device if isinstance(device, int) else torch.device(device).index


def _device_module():
    module = types.ModuleType("torch.sim")
    module.is_available = module.is_initialized = lambda: True
    module.device_count = lambda: 4
    module.current_device = lambda: torch._C._accelerator_getDeviceIndex()
    module.set_device = lambda device: torch.accelerator.set_device_index(_index(device))
    module.device = lambda device: torch.accelerator.device_index(_index(device))
    module._is_in_bad_fork = lambda: False
    module.manual_seed_all = module.manual_seed = lambda seed: None  # random ops draw from the CPU generator
    module.get_rng_state = lambda device=None: torch.get_rng_state()
    module.set_rng_state = lambda state, device=None: torch.set_rng_state(state)
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    module.synchronize = lambda device=None: None
    module.Stream, module.Event, module.current_stream = torch.Stream, torch.Event, torch.accelerator.current_stream
    module.stream = lambda stream: contextlib.nullcontext()
    return module


def _lstm_cell(inputs, hidden, cell, input_bias=None, hidden_bias=None):
    gates = inputs + hidden if input_bias is None else inputs + hidden + input_bias + hidden_bias
    enter, forget, candidate, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * cell.tanh(), cell, inputs.new_empty(0)


def _gru_cell(inputs, hidden, state, input_bias=None, hidden_bias=None):
    x_reset, x_keep, x_new = (inputs if input_bias is None else inputs + input_bias).chunk(3, 1)
    h_reset, h_keep, h_new = (hidden if hidden_bias is None else hidden + hidden_bias).chunk(3, 1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return new + (x_keep + h_keep).sigmoid() * (state - new), inputs.new_empty(0)


def _autocasting(name, dtype):
    op = getattr(torch.ops.aten, name).default

    def cast(value):
        eligible = torch.is_tensor(value) and value.device.type == "sim" and value.is_floating_point()
        return value.to(dtype or torch.get_autocast_dtype("sim")) if eligible and value.element_size() < 8 else value

    def kernel(*args, **kwargs):
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
            return op(*map(cast, args), **kwargs)

    return kernel


torch.ops.load_library(library())
torch.utils.rename_privateuse1_backend("sim")
torch._register_device_module("sim", _device_module())
torch.utils.generate_methods_for_privateuse1_backend()

_aten, _everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
with warnings.catch_warnings(action="ignore"):
    _aten.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
    _aten.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
# Autocast covers a short list of ops, not CUDA's whole policy. All others fall through.
_everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for _name in LOW_PRECISION + FULL_PRECISION:
    _aten.impl(_name, _autocasting(_name, torch.float32 if _name in FULL_PRECISION else None), "AutocastPrivateUse1")
