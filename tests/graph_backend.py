"""A compiler backend that treats memory as CUDA graphs do, on any device.

CUDA graphs take back every output of a forward or a backward at the next marked step. This fills them with NaN.
"""

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.multiprocessing.reductions import StorageWeakRef

_outputs = []


def _mark_step_begin():
    while _outputs:
        reference = _outputs.pop()  # it must outlive the use of its pointer
        if (storage := torch.UntypedStorage._new_with_weak_ptr(reference.cdata)) is not None:
            storage.fill_(255)


def _compiler(graph, _):
    def run(*arguments):
        inputs = {own.untyped_storage().data_ptr() for own in arguments if torch.is_tensor(own)}

        def is_fresh(value):
            return torch.is_tensor(value) and value.untyped_storage().data_ptr() not in inputs

        outputs = [own.contiguous() if is_fresh(own) else own for own in graph(*arguments)]
        _outputs.extend(StorageWeakRef(o.untyped_storage()) for o in outputs if is_fresh(o) and o.is_floating_point())
        return outputs

    return make_boxed_func(run)


def like_cuda_graphs(graph, inputs, **_):
    torch.compiler.cudagraph_mark_step_begin = _mark_step_begin
    return aot_autograd(fw_compiler=_compiler, bw_compiler=_compiler)(graph, inputs)


OPTIONS = {"backend": like_cuda_graphs, "mode": "reduce-overhead"}
