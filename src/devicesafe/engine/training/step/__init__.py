"""The pieces of a step that need no strategy.

objective.py         what the engine needs of an objective
calling.py           calls the objective, checks its result, and weights the micro-batches
optimizers.py        builds each phase's optimizer, parameter groups and scheduler
whole_batch.py       gathers all micro-batches' predictions for a `whole_batch` loss
buffers.py           controls which micro-batches update buffers and counters
counting.py          counts the items that a loss averages over
means.py             weighted means over micro-batches and ranks
graphs.py            keeps a loss with weight zero from adding NaN to the gradients
"""
