"""Builds the objective and the metrics of a command. Rank 0 adds the preflight's verdict."""

from typing import Any

import torch

from ...failures import InputError
from ..building.datasets import build_samples
from ..building.lightning_parts import trains_itself
from ..building.parts import build_metrics, build_objective
from ..building.trainable import build_trainable
from ..config import Config
from ..config.defaults import with_defaults
from ..training.devices.layout import Layout
from ..training.lightning_module.objective import ModuleObjective
from ..training.loading.batches import training_split
from ..training.loading.samples import Samples
from ..training.loading.schedule import Schedule
from ..training.parts import Parts
from ..training.randomness.global_state import restoring_global_state
from .cautions import preflight
from .findings import Caution, Findings
from .lightning_module import examine_validation
from .metrics import try_metrics
from .probe import Probe, device_and_seconds, without_prints_or_breakpoints


def parts_for_training(
    config: Config, layout: Layout, train: Samples, val: dict[str, Samples], probes: bool = True
) -> tuple[Parts, list[str]]:
    """Returns the parts, and the warnings to print. Without values, `probes` must be off."""
    findings = Findings()
    # First, so that the two copies of the network are not held at once.
    if layout.rank == 0 and probes:
        findings = preflight(config, train, *device_and_seconds(config, layout), val.get("val"))
    objective = _owner_of(train) or build_trainable(config, train)
    parts = Parts(objective, build_metrics(config), val, findings.adaptations)
    refusals = [
        _text(caution) for caution in findings.cautions if _refuses(caution, config, layout)
    ]
    if findings.needs_two_samples and (remedy := _remedy_for_a_lone_sample(config, layout, train)):
        refusals.append(f"BatchNorm cannot train on one sample, which it would get. {remedy}")
    if refusals:
        parts.verdict = InputError(refusals[0])
    elif layout.rank == 0 and probes:
        try_metrics(config, layout, parts)
    is_split = layout.total_devices * config.trainer.accumulate_grad_batches > 1
    warned = [caution for caution in findings.cautions if caution.refused == "none"]
    return parts, [_text(each) for each in warned if is_split or each.kind != "logged_mean"]


def parts_for_evaluation(
    config: Config, layout: Layout, sets: dict[str, Samples], split: str
) -> Parts:
    """Validation's micro-batches are the same on any devices, so nothing needs to be refused."""
    samples, findings, stage = sets["val"], Findings(), "test" if split == "test" else "fit"
    place = device_and_seconds(config, layout)
    if trains_itself(config):
        if layout.rank == 0 and layout.processes > 1:
            with without_prints_or_breakpoints():
                probe = Probe(config, build_objective(config, samples, stage), samples, *place)
                findings.adaptations.of_module = examine_validation(probe, samples, split)
    elif layout.rank == 0 and config.val_batch_size != 1:
        findings = preflight(config, samples, *place)
    objective = _owner_of(samples) or build_objective(config, samples, stage)
    return Parts(objective, build_metrics(config), sets, findings.adaptations)


def _owner_of(samples: Samples) -> Any:
    """The objective of a LightningModule that has given its own loaders, and may use their data."""
    return samples.owner if isinstance(samples.owner, ModuleObjective) else None


@restoring_global_state()
def has_noise(config: Config) -> bool:
    """Whether the loss depends on the seed, as with dropout."""
    config = with_defaults(config)
    return preflight(config, build_samples(config, "train"), torch.device("cpu")).has_noise


def _refuses(caution: Caution, config: Config, layout: Layout) -> bool:
    several = layout.total_devices > 1
    is_split = several or config.trainer.accumulate_grad_batches > 1
    return {"all": True, "split": is_split, "devices": several, "none": False}[caution.refused]


def _remedy_for_a_lone_sample(config: Config, layout: Layout, train: Samples) -> str | None:
    """None if BatchNorm gets at least two samples in every pass of the run."""
    split, schedule = training_split(config, layout), Schedule(config, len(train))

    def has_a_lone_sample(size: int) -> bool:
        passes = [[len(part) for part in parts] for parts in split.cut(size)]
        return any((sum if split.sync_batchnorm else min)(rows) == 1 for rows in passes)

    if has_a_lone_sample(min(config.batch_size, len(train))):
        return f"Raise {'micro_batch_size' if config.micro_batch_size else 'batch_size'}."
    short = len(train) % config.batch_size
    is_reached = not config.drop_last and schedule.last_step >= schedule.epoch_steps
    if short and is_reached and has_a_lone_sample(short):
        return f"Each epoch ends on a batch of {short}: set drop_last=true."
    return None


def _text(caution: Caution) -> str:
    return f"{caution.message[0].lower()}{caution.message[1:]} {caution.fix}"
