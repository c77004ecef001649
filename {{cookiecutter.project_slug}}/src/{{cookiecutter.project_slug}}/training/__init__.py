"""The engine: the same result on any number of devices, through any interruption.

No recipe needs to edit it. To read it, start with `step.py`, then `supervisor.py`.

One optimizer step
    batches.py        which samples a step has, and how they are cut into micro-batches
    loading.py        loads them through `samples.py`, in data workers or in this process
    step.py           the step from top to bottom: phases, passes, backward, optimizers
    runner.py         one forward and backward pass, under the strategy and the precision
    calling.py        calls the objective on one micro-batch, and checks what it returns
    whole_batch.py    gives a loss with `whole_batch = True` the samples of all micro-batches
    buffers.py        keeps buffers, such as BatchNorm's statistics, independent of the devices
    graphs.py         keeps a micro-batch without tokens from adding NaN to the gradients
    optimizers.py     builds each phase's optimizer, parameter groups and scheduler
    seeding.py        derives every seed from the step, so that no random state is saved

Between steps
    schedule.py       what is due after step n
    supervisor.py     does what is due: logs, saves, stops
    validation.py     scores the validation set, with `metric_scores.py` and `means.py`
    finite.py         ends a run whose loss, weights or buffers are not finite
    stopping.py       turns a signal to one rank into a decision of all ranks
    checkpoints.py    the checkpoint file

Setting up
    engine.py         `fit` and `validate`, which put the Trainer together
    module.py         the LightningModule, through which the Trainer reaches the step
    callbacks.py      builds the config's callbacks, and refuses those that cannot work
    monitoring.py     checks the names of monitored scores
    lightning_internals.py    every use of a private part of Lightning
    profiling.py      profiles a few steps
    numerics.py       deterministic kernels and TF32
    global_state.py   restores what training changes in the process
    allocator.py      speeds up CPU steps in processes of our own

devices/              processes, process groups and strategies
records/              the run folder, the logs and the console
"""
