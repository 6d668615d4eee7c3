"""The inside of the `fsdp` strategy.

model.py              the wrapper that drives FSDP2: when weights are gathered, and gradients reduced
wholes.py             carries writes between a whole parameter and its shard
block_order.py        checks that the ranks run the same blocks
half.py               which weights are gathered in bf16
on_host.py            the gather and the reduce between CPU ranks
tensor_plans.py       which layers tensor parallelism splits
tensor_parallel.py    splits them, and checks the result
split.py              tells exact noise where features are split
fsdp_compat.py        FSDP2's private names
"""
