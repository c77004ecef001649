"""The training engine: the same result on any number of devices, through any interruption.

No recipe needs to edit it. To follow one step, read `step/optimizer_step.py`, and then
`supervision/supervisor.py`. To follow a resume, read `engine.py` and `records/run_folder.py`.
Each folder's `__init__.py` lists its files.

engine.py                 `fit` and `validate`, which assemble Lightning's Trainer and run it
parts.py                  what is trained, and what the preflight found that it needs
module.py                 the LightningModule, through which the Trainer reaches the step
checkpoints.py            reads and writes checkpoint files
seeding.py                derives every seed from the step, so that no random state is saved
generators.py             finds and reseeds the generators that datasets and modules keep
callbacks.py              builds the config's callbacks, and refuses those that cannot work
lightning_internals.py    every use of a private part of Lightning
profiling.py              profiles a few steps
numerics.py               deterministic kernels and TF32
global_state.py           restores the generators and settings that training changes
allocator.py              tunes glibc's malloc, which speeds up steps on the CPU

loading/                  which samples a step gets, and how they are loaded
step/                     one optimizer step: phases, forward and backward passes, optimizers
scoring/                  validation: loss terms and metrics, reduced over all ranks
supervision/              what happens between steps: logging, saving and stopping
devices/                  processes, process groups and strategies
records/                  the run folder, the logs and the console
"""
