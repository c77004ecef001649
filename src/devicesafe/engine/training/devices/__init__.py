"""Where a run executes: its devices, its processes and its strategy.

layout.py            picks the devices and the strategy, from the config and the launcher
gpus.py              finds out whether this build of torch can use each GPU
launch.py            starts one process per device, where torchrun or srun has not
group.py             the process group: barrier, broadcast, all-reduce and all-gather
network.py           checks that several nodes can reach each other

strategies.py        builds the Lightning strategy that the config names
ddp.py               DDP: when gradients are all-reduced
sharded.py           FSDP
data_parallel.py     DataParallel
sync_batchnorm.py    BatchNorm statistics over all devices
lockstep.py          lets devices meet at a layer, and notices when they run different ones
usage.py             finds unused parameters, for all three strategies
"""
