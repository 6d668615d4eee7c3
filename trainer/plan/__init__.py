"""`Trainer.plan`: the user's step, run on fake tensors as rank 0 of a cluster that need not exist.

planner.py        tries the candidates, and chooses the simplest that fits
candidates.py     which strategies and meshes are worth trying
trial.py          one candidate: the real `build`, and a few updates
meter.py          measures one update or evaluation
loops.py          the real loops, on given batches
batches.py        those batches
state.py          weights, gradients and optimiser state
doubts.py         signs that a real run will take more
files.py          keeps the user's code from saving fakes
search.py         the largest micro-batch that fits
stand_ins.py      puts fakes in the place of the user's weights
fake_devices.py   runs each operator without its data
values.py         what a step gets when it reads a fake tensor
ledger.py         counts memory and traffic
mirror.py         the other ranks
report.py         the result, as text and as JSON
sizes.py          amounts of memory, as people write them
fake_compat.py    torch's private names
"""
