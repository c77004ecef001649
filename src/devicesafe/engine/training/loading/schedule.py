"""How long a run is, and what is due after each of its steps."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ...config import Config

UNKNOWN_LENGTH = 10**12  # stands for that of a stream, whose end shows only when it is reached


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

    @property
    def is_open_ended(self) -> bool:
        """Whether only the end of a stream will show the run's length."""
        return self.samples == UNKNOWN_LENGTH and self.last_step >= self.epoch_steps

    def after(self, step: int, ends_early: bool = False, epochs: int | None = None) -> Due:
        """Returns what is due after `step`. The last step always validates, logs and saves.

        `epochs` is the number of finished epochs if the step ends one, and else 0.
        """
        trainer, last = self.config.trainer, ends_early or step == self.last_step
        if epochs is None:
            epochs = 0 if step % self.epoch_steps else step // self.epoch_steps
        by_epoch = bool(epochs and trainer.check_val_every_n_epoch)
        validate = last or _is_due(step, trainer.val_check_interval)
        validate |= _is_due(epochs, trainer.check_val_every_n_epoch)
        log = validate or by_epoch or _is_due(step, trainer.log_every_n_steps)
        save = last or _is_due(step, self.config.checkpoint.every_n_steps)
        return Due(validate, log, save)


def _is_due(count: int, interval: int | None) -> bool:
    return bool(count and interval and count % interval == 0)
