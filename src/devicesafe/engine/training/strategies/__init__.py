"""One device, DataParallel, DDP and FSDP, behind one interface.

parallelism.py       that interface, and one device. Start here
runner.py            runs the objective through it
choosing.py          builds the Lightning strategy that the config names, and its `Parallelism`
data_parallel.py     DataParallel
ranks.py             what DDP and FSDP have in common
ddp.py               DDP: when gradients are all-reduced
sharded.py           FSDP
first_rank.py        under FSDP, hands out the weights that only rank 0 has built
sync_batchnorm.py    BatchNorm statistics over all devices
lockstep.py          lets devices meet at a layer, and notices when they run different ones
usage.py             finds unused parameters
"""
