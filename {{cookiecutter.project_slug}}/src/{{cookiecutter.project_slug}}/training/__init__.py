"""The engine: the same result on any number of devices, through any interruption.

No recipe needs to edit it. To read it, start with `step/optimizer_step.py`, then
`supervision/supervisor.py`.

engine.py                 `fit` and `validate`, which put the Trainer together
module.py                 the LightningModule, through which the Trainer reaches the step
checkpoints.py            the checkpoint file
seeding.py                derives every seed from the step, so that no random state is saved
callbacks.py              builds the config's callbacks, and refuses those that cannot work
lightning_internals.py    every use of a private part of Lightning
profiling.py              profiles a few steps
numerics.py               deterministic kernels and TF32
global_state.py           restores what training changes in the process
allocator.py              speeds up CPU steps in processes of our own

loading/                  which samples a step has, and how they are loaded
step/                     one optimizer step: phases, forward and backward passes, optimizers
scoring/                  validation: loss terms and metrics, reduced over all ranks
supervision/              what happens between steps: logging, saving and stopping
devices/                  processes, process groups and strategies
records/                  the run folder, the logs and the console
"""
