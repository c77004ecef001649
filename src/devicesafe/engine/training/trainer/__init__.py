"""Lightning's side of a run.

assembly.py               builds the Trainer
module.py                 the LightningModule, through which the Trainer reaches the step
optimizer_step.py         the step: every phase, over every micro-batch
callbacks.py              builds the config's callbacks, and refuses those that cannot work
monitoring.py             checks the names that best.ckpt and callbacks monitor
profiling.py              profiles a few steps
lightning_internals.py    every use of a private part of Lightning
"""
