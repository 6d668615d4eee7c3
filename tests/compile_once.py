"""The tests' fork server imports this. Otherwise each rank that compiles would first build dynamo's tables."""

import torch

weight = torch.ones(2, 2, requires_grad=True)
torch.compile(lambda x: torch.nn.functional.linear(x, weight).tanh().square().mean(), backend="aot_eager")(
    weight
).backward()
torch.compiler.reset()
torch._dynamo.utils.counters.clear()
