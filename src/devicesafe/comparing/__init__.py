"""`devicesafe compare`: holds a run on N GPUs against one on a single GPU, or a resumed one.

The two runs go side by side. The *reference* records each step. The *follower* reads that record,
compares it with its own, and then takes over the reference's rate, gradients and weights. So every
step starts from the same state, and rounding cannot pile up.

command.py       starts both runs, and merges their reports. Start here
probes.py        what each run's processes get
records.py       what is recorded of a step, and the folder through which it is handed over
recorder.py      fills that record, in both runs
tensors.py       flattens weights and gradients, and puts shards together
numbers.py       records the numbers that a script reads, prints and logs
reference.py     writes the records. Under --resume, it also starts the second run at a checkpoint
follower.py      reads them, and reports what differs
differences/     the comparison
loaders.py       follows the script's loaders, and records the ranks' batches
serving.py       gives the follower their joint batch
joining.py       builds that batch
neutral.py       takes out dropout, noise, BatchNorm and 16-bit rounding
launchers.py     makes the follower one process, with a rendezvous of its own
"""
