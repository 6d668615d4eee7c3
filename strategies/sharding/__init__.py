"""The inside of the `fsdp` strategy.

layout.py             shards a model, and reads the values of an empty one
views.py              shows it as an ordinary model, for a hook
model.py              the wrapper that drives FSDP2: when weights are gathered, and gradients reduced
wholes.py             carries writes between a whole parameter and its shard
guards.py             warns where ordinary code would get a shard wrong
block_order.py        checks that the ranks run the same blocks
half.py               which weights are gathered in bf16
on_host.py            the gather and the reduce between CPU ranks
tensor_plans.py       which layers tensor parallelism splits
tensor_parallel.py    splits them
plan_check.py         checks that a plan changes no result
split.py              tells exact noise where features are split
fsdp_compat.py        FSDP2's private names
"""
