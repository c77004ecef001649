"""How long a run is, and what is due after each of its steps."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ...config import Config


def steps_per_epoch(config: Config, samples: int) -> int:
    batches = samples / config.batch_size
    return math.floor(batches) if config.drop_last else math.ceil(batches)


def total_steps(max_steps: int | None, max_epochs: int | None, epoch_steps: int) -> int:
    """Returns the run's length in steps, from whichever limit comes first."""
    return min(limit for limit in (max_steps, (max_epochs or 0) * epoch_steps) if limit)


class Due(NamedTuple):
    validate: bool
    log: bool
    save: bool


@dataclass(frozen=True)
class Schedule:
    config: Config
    samples: int  # in the training set

    @property
    def epoch_steps(self) -> int:
        return steps_per_epoch(self.config, self.samples)

    @property
    def last_step(self) -> int:
        trainer = self.config.trainer
        return total_steps(trainer.max_steps, trainer.max_epochs, self.epoch_steps)

    def after(self, step: int, ends_early: bool = False) -> Due:
        """Returns what is due after `step`. The last step always validates, logs and saves."""
        last = ends_early or step == self.last_step
        validate = last or step % self.config.trainer.val_check_interval == 0
        log = validate or step % self.config.trainer.log_every_n_steps == 0
        save = last or step % self.config.checkpoint.every_n_steps == 0
        return Due(validate, log, save)
