"""Learning rate schedules that torch lacks. Any scheduler of torch's works too."""

import math

from devicesafe.engine import InputError
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


class WarmupCosine(LRScheduler):
    """Rises linearly to each group's rate, then falls along a cosine to `final_factor` of it.

    Leave `total_steps` out of the config, and it is the length of the run.
    """

    def __init__(
        self, optimizer: Optimizer, warmup_steps: int, total_steps: int, final_factor: float = 0.0
    ) -> None:
        if warmup_steps < 0 or final_factor < 0:
            raise InputError("warmup_steps and final_factor must be at least 0.")
        self.warmup_steps, self.total_steps = warmup_steps, total_steps
        self.final_factor = final_factor
        super().__init__(optimizer)

    def get_lr(self) -> list:
        return [rate * self.factor(self.last_epoch) for rate in self.base_lrs]

    def factor(self, steps_done: int) -> float:
        if steps_done < self.warmup_steps:
            return (steps_done + 1) / self.warmup_steps
        progress = (steps_done - self.warmup_steps) / max(self.total_steps - self.warmup_steps, 1)
        cosine = (1 + math.cos(math.pi * min(progress, 1))) / 2
        return self.final_factor + (1 - self.final_factor) * cosine
