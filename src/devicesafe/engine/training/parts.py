"""What the engine trains or validates, and how it is adapted to being split into micro-batches."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ...failures import InputError
from ..config import Config
from .devices.group import Group
from .devices.layout import Layout
from .loading.batches import BatchPlan, validation_plans
from .loading.samples import Samples
from .step.buffers import save_attributes
from .step.calling import summed_terms
from .step.objective import Objective
from .step.whole_batch import whole_batch_losses
from .strategies.sync_batchnorm import replace_torchs_sync


@dataclass
class Adaptations:
    """What the preflight has found that an objective needs, to equal a plain loop on one device."""

    summed_terms: dict[str, set[str]] = field(default_factory=dict)  # by phase
    whole_batch: list[str] = field(default_factory=list)  # the names of loss modules
    attributes: list[str] = field(default_factory=list)  # such as a counter, to save

    def apply_to(self, objective: nn.Module) -> None:
        vars(objective)["summed_terms"] = self.summed_terms
        save_attributes(objective, self.attributes)
        for name in self.whole_batch:
            vars(objective.get_submodule(name))["whole_batch"] = True


@dataclass
class Parts:
    """The objects that the config names, apart from the training set."""

    objective: Objective
    metrics: dict[str, Any]
    val: Samples
    verdict: Adaptations | InputError = field(default_factory=Adaptations)  # rank 0's counts

    def prepare(self, group: Group) -> None:
        """Adapts the objective alike on every rank, or raises rank 0's refusal on all of them."""
        group.broadcast_or_raise(self.verdict).apply_to(self.objective)
        replace_torchs_sync(self.objective)

    def val_plans(self, config: Config, layout: Layout) -> list[BatchPlan]:
        is_summed = any(summed_terms(self.objective).values())
        loss_of_batch = is_summed or bool(whole_batch_losses(self.objective))
        return validation_plans(config, layout, len(self.val), loss_of_batch)
