"""One optimizer step.

optimizer_step.py    the step: every phase, over every micro-batch. Start here
runner.py            one forward and backward pass, under the strategy and autocast
calling.py           calls the objective, checks its result, and weights the micro-batches
optimizers.py        builds each phase's optimizer, parameter groups and scheduler
whole_batch.py       gathers all micro-batches' predictions for a `whole_batch` loss
buffers.py           controls which micro-batches update buffers and counters
meetings.py          picks the layers at which devices must meet, such as BatchNorm
graphs.py            keeps a loss with weight zero from adding NaN to the gradients
"""
