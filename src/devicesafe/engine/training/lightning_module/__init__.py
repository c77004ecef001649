"""Trains a user's LightningModule as one more objective.

The module sees a run on one device. Where a batch is split, each micro-batch starts from the same
state, and what it logs and changes is merged into what the whole batch would have done.

hooks.py        calls the module's hooks and schedulers at their places in a step and an epoch
scores.py       the same for a validation, whose scores are what the module logs
objective.py    calls its `training_step`, `validation_step` or `test_step`
effects.py      records what one of those logs and changes, and applies that later
merging.py      merges the effects of a batch's micro-batches
logbook.py      stands in for `self.log`, and reduces over an epoch
saved_state.py  the attributes that a resumed run needs
view.py         stands in for `self.trainer`
overrides.py    which hooks a module defines, and which are refused
"""
