"""Where a run executes: its devices and its processes.

layout.py            picks the devices and the strategy, from the config and the launcher
gpus.py              finds out whether this build of torch can use each GPU
launch.py            starts one process per device, where torchrun or srun has not
group.py             the process group: barrier, broadcast, all-reduce and all-gather
network.py           checks that several nodes can reach each other
numerics.py          deterministic kernels and TF32
"""
