"""Fills in the defaults that depend on other keys, or on the rules that a run began with."""

import copy

from .datasets import hold_out_by_default
from .schema import Config


def with_defaults(config: Config) -> Config:
    """Returns a copy in which those keys are set, as the run will store them."""
    config = copy.deepcopy(config)
    hold_out_by_default(config)
    if config.trainer.sync_batchnorm is None:
        config.trainer.sync_batchnorm = not (config.micro_batch_size or config.has_first_rules)
    return config
