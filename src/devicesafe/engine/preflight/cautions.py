"""Examines an objective: what it needs in order to be split, and what stands in the way.

It builds its own copy of the objective, so nothing that it runs can change the run.
"""

import contextlib
import copy
import math
from dataclasses import replace
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from ..building.parts import build_metrics
from ..building.trainable import build_trainable, loss_layer_parameters, trained_parameters
from ..config import Config
from ..training.devices.group import Group
from ..training.devices.numerics import cuda_numerics
from ..training.lightning_module.objective import ModuleObjective
from ..training.loading.samples import Samples
from ..training.scoring.metric_scores import MetricScores, is_torchmetric
from ..training.step.objective import Objective
from ..training.step.whole_batch import whole_batch_losses
from . import state
from .findings import Caution, Findings, Kind, Refused
from .lightning_module import examine_validation, find_rules, merging_cautions, ready_for_trials
from .probe import (
    PROBED_SAMPLES,
    Probe,
    equal,
    inconclusive_on_error,
    without_prints_or_breakpoints,
)
from .reduction import Mismatch, find_reduction


def preflight(
    config: Config,
    samples: Samples,
    device: torch.device,
    seconds: float = math.inf,
    val: Samples | None = None,
) -> Findings:
    """Runs the objective on a few samples. If they do not fit the device, on two."""
    if "split" in config.check.skip or config.has_first_rules:
        return Findings()
    for size in (PROBED_SAMPLES, 2):
        objective = _copy_of_objective(config, samples)
        untrained = _untrained_parameters(config, objective)
        with without_prints_or_breakpoints(), cuda_numerics(replace(config.trainer, tf32=False)):
            if is_module := isinstance(objective, ModuleObjective):
                ready_for_trials(config, objective)
                objective.evaluation = "train"  # also where a test turns dropout off by eval()
            probe = Probe(config, objective, samples, device, seconds, size)
            findings = _examine(config, probe, untrained)
            if is_module and val is not None:
                findings.adaptations.of_module |= examine_validation(probe, val, "val")
        if not probe.ran_out:
            return findings
    message = "There was too little memory or time to test whether the split changes the result."
    fix = "If the loss is a mean over samples, or has a count(), set check.skip=[split]."
    refused: Refused = "none" if _is_known_to_be_a_mean(config, objective) else "split"
    return Findings(cautions=[Caution("memory", refused, objective, message, fix)])


def _is_known_to_be_a_mean(config: Config, objective: Objective) -> bool:
    is_torchs = type(objective.loss).__module__ == torch.nn.L1Loss.__module__
    overrides_count = type(objective).count is not config.package.objective_class.count
    if isinstance(objective, ModuleObjective):
        overrides_count = hasattr(objective.model, "count")
    has_count = overrides_count or hasattr(objective.loss, "count")
    return has_count or (is_torchs and objective.loss.reduction in ("mean", "batchmean"))


def _copy_of_objective(config: Config, samples: Samples) -> Objective:
    with without_prints_or_breakpoints(), contextlib.suppress(Exception):
        objective = build_trainable(config, samples)
        with contextlib.suppress(Exception):  # some modules, such as weight_norm's, refuse
            return copy.deepcopy(objective)  # a cached factory shares its module with the run
        return objective
    return build_trainable(
        config, samples
    )  # fails again, with the prints and breakpoints that lead to it


def _examine(config: Config, probe: Probe, untrained: list[str]) -> Findings:
    """The order matters, since each test builds on what the earlier ones have set up."""
    findings, objective = Findings(), probe.objective
    is_fixed = config.micro_batch_size is not None

    def note(kind: Kind, refused: Refused, culprit: object, message: str, fix: str) -> None:
        findings.cautions.append(Caution(kind, refused, culprit, message, fix))

    if _has_unseeded_samples(probe):
        message = "data.train gives other samples under the same seed, so no two runs will agree."
        fix = "Draw from a global generator, or from one that the dataset keeps as an attribute."
        note("own_generator", "none", probe.samples.dataset, message, fix)
    if name := state.find_changed_parameter(probe):
        message = f"The forward pass changes `{name}`, so the result depends on the device count."
        fix = "Change parameters once in each step, in a callback's on_train_batch_end."
        note("changed_parameter", "devices", objective.model, message, fix)
    findings.adaptations.attributes = state.find_changing_attributes(probe) or []
    findings.adaptations.apply_to(objective)
    if not name and state.has_hidden_state(probe):
        message = (
            "The same forward pass gives another loss each time, so the objective has state that "
            "no checkpoint holds, or a generator that cannot be seeded."
        )
        fix = "Keep state in buffers. To accept a run that cannot be repeated: check.skip=[split]."
        note("unsaved_state", "all", objective.model, message, fix)
        return findings
    if name := _first_with_a_gradient(probe, untrained):
        fix = "List its module in phases(), or freeze it with requires_grad_(False)."
        note(
            "untrained", "all", objective, f"The loss needs `{name}`, but no phase trains it.", fix
        )
    findings.has_noise = bool(inconclusive_on_error(Probe.is_noisy)(probe))
    findings.needs_two_samples = bool(_batchnorm_refuses_one_sample(probe))
    if len(probe.whole) < 2:
        return findings

    is_quiet = bool(probe.isolate_samples())
    reduction = find_reduction(probe, findings.adaptations, is_quiet)
    if not isinstance(reduction, Mismatch):
        findings.adaptations = reduction
        reduction.apply_to(objective)
    elif not is_fixed:
        message = (
            f"A split changes the result: a batch has the loss {reduction.whole:.6g}, but its "
            f"micro-batches give {reduction.parts:.6g}."
        )
        fix = (
            "If the loss is a mean over tokens or weights, give it or the objective a count(). "
            "Otherwise set micro_batch_size, which makes the split the same on any devices."
        )
        if isinstance(objective, ModuleObjective):
            fix = fix.replace("it or the objective a count()", "the module a count(batch)")
        note("loss_mean", "split", objective.loss or objective, message, fix)
    if isinstance(objective, ModuleObjective):
        rules = find_rules(probe)
        findings.adaptations.of_module["rules"] = rules or {}
        findings.cautions += merging_cautions(config, objective, rules)
    if not is_fixed and (name := state.find_state_that_follows_the_data(probe)):
        message = f"Each device would update `{name}` from its own samples alone."
        fix = "Set micro_batch_size, which makes the split the same on any devices."
        note("split", "devices", objective.model, message, fix)
    if config.val_batch_size == 1 and _is_constant_on_single_samples(probe):
        message = "In validation the loss gets one sample, and none to compare it with."
        note("whole_batch", "all", objective, message, "Set val_batch_size=null, or a larger one.")
    if is_quiet and config.val_batch_size is None:
        metrics = build_metrics(config)
        if name := _find_metric_that_is_no_mean(probe, metrics):
            message = f"The metric {name} is not a mean over samples, so batches change its value."
            fix = (
                "For the whole set's value, make it a torchmetrics Metric. For its mean over "
                "batches, set val_batch_size."
            )
            note("metric_mean", "all", metrics[name], message, fix)
    return findings


def _untrained_parameters(config: Config, objective: Objective) -> list[str]:
    """Those that are neither frozen nor in a phase. Of a loss's layers, that is the usual way."""
    settled = trained_parameters(objective)
    if not config.train_loss_layers:
        settled |= set(loss_layer_parameters(objective).values())
    return [
        name for name, w in objective.named_parameters() if w.requires_grad and w not in settled
    ]


@inconclusive_on_error
def _first_with_a_gradient(probe: Probe, names: list[str]) -> str | None:
    """Leaves out what runs without gradients, such as a teacher."""
    weights = [probe.objective.get_parameter(name).requires_grad_() for name in names]
    try:
        for phase in probe.objective.phases() if names else ():
            if (loss := probe.run(phase, [probe.whole[:2]])[0].loss).requires_grad:
                gradients = torch.autograd.grad(loss, weights, allow_unused=True)
                if used := [n for n, g in zip(names, gradients, strict=True) if g is not None]:
                    return used[0]
        return None
    finally:
        probe.objective.requires_grad_(False)


@inconclusive_on_error
def _batchnorm_refuses_one_sample(probe: Probe) -> bool:
    try:
        for phase in probe.objective.phases():
            if any(isinstance(layer, _BatchNorm) for layer in probe.objective.modules()):
                probe.run(phase, probe.singles[:1])
    except ValueError as error:
        return "more than 1 value per channel" in str(error)
    return False


@inconclusive_on_error
def _has_unseeded_samples(probe: Probe) -> bool:
    first, second = (probe.samples.read(probe.indices[:2], probe.seed) for _ in range(2))
    return not equal(first, second)


@inconclusive_on_error
def _is_constant_on_single_samples(probe: Probe) -> bool:
    """As a contrastive loss is, unlike a Dice loss."""
    if not whole_batch_losses(probe.objective):
        return False
    losses = []
    for index in probe.indices:
        probe.use_samples([index])
        losses.append(probe.losses()[-1])
    probe.use_batch(0)
    return not any(probe.differ(losses[0], other) for other in losses)


@inconclusive_on_error
def _find_metric_that_is_no_mean(probe: Probe, metrics: dict[str, Any]) -> str | None:
    if not (
        callables := {name: each for name, each in metrics.items() if not is_torchmetric(each)}
    ):
        return None
    phase, results = list(probe.objective.eval().phases())[-1], []
    for parts in ([probe.whole], probe.halves):
        scores = MetricScores(callables, probe.device)
        for part, _, prediction in probe.run(phase, parts):
            scores.add(prediction, part.target, part.rows)
        results.append(scores.compute(Group()))
    whole, halves = results
    return next((name for name in whole if probe.differ(whole[name], halves[name])), None)
