"""What the engine trains or validates, and how it is fitted to the run's devices."""

from dataclasses import dataclass
from typing import Any

from ..config import Config
from ..objective import Objective
from .devices.group import Group
from .devices.layout import Layout
from .devices.sync_batchnorm import convert_batchnorm
from .loading.batches import BatchPlan, validation_plans
from .loading.samples import Samples
from .step.whole_batch import wants_whole_batch


@dataclass
class Parts:
    """The objects that the config names, apart from the training set."""

    objective: Objective
    metrics: dict[str, Any]
    val: Samples

    def prepare(self, config: Config, layout: Layout, group: Group, training: bool) -> None:
        if training and config.trainer.sync_batchnorm:
            convert_batchnorm(self.objective, layout)

    def val_plans(self, config: Config, layout: Layout) -> list[BatchPlan]:
        return validation_plans(config, layout, len(self.val), wants_whole_batch(self.objective))
