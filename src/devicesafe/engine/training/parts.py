"""What the engine trains or validates, and how it is adapted to being split into micro-batches."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ...failures import InputError
from ..config import Config
from .devices.group import Group
from .devices.layout import Layout
from .lightning_module.objective import ModuleObjective
from .loading.batches import BatchPlan
from .loading.samples import Samples
from .loading.streams import Stream
from .loading.validation_batches import validation_plans, whole_batch_plans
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
    of_module: dict[str, Any] = field(default_factory=dict)  # attributes of a `ModuleObjective`

    def apply_to(self, objective: nn.Module) -> None:
        vars(objective).update(self.of_module)
        vars(objective)["summed_terms"] = self.summed_terms
        save_attributes(objective, self.attributes)
        for name in self.whole_batch:
            vars(objective.get_submodule(name))["whole_batch"] = True


@dataclass
class Parts:
    """The objects that the config names, apart from the training set."""

    objective: Objective
    metrics: dict[str, Any]
    val: dict[str, Samples]  # "val", and each of `data.other_val`. A LightningModule may have none
    verdict: Adaptations | InputError = field(default_factory=Adaptations)  # rank 0's counts

    def prepare(self, group: Group) -> None:
        """Adapts the objective alike on every rank, or raises rank 0's refusal on all of them."""
        group.broadcast_or_raise(self.verdict).apply_to(self.objective)
        replace_torchs_sync(self.objective)
        for samples in self.val.values():
            if isinstance(samples, Stream):  # rank 0 has counted it
                samples.length = group.broadcast(samples.length)

    def val_plans(self, config: Config, layout: Layout, name: str) -> list[BatchPlan]:
        samples = self.val[name]
        if isinstance(self.objective, ModuleObjective):
            shared = self.objective.shares_validation and layout.distributed
            plans = whole_batch_plans(config, layout, samples.whole_batches(config), shared)
        else:
            is_summed = any(summed_terms(self.objective).values())
            loss_of_batch = is_summed or bool(whole_batch_losses(self.objective))
            plans = validation_plans(config, layout, len(samples), loss_of_batch)
        for plan in plans:
            plan.place = plan.place._replace(set_name=name)
        return plans
