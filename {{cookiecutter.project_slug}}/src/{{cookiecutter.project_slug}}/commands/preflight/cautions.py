"""Finds what would silently make the result depend on the devices or on an interruption.

It builds its own copy of the objective, so nothing that it runs can change the run.
"""

import contextlib
import copy
import io
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple
from unittest.mock import patch

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from ...config import Config
from ...objective import Objective
from ...training.loading.samples import Samples
from ...training.step.optimizers import parameters_by_phase
from ...training.step.whole_batch import wants_whole_batch
from ..parts import build_metrics, build_objective
from .split_probe import SplitProbe

SPLIT_REMEDY = "Set micro_batch_size, which fixes the split"
# Users' scripts test for these words in the output of `check --json`, so none may be renamed.
Kind = Literal[
    "changed_parameter",
    "eval_mode",
    "loss_mean",
    "memory",
    "metric_mean",
    "own_generator",
    "split",
    "unsaved_state",
    "untrained",
    "whole_batch",
]


class Caution(NamedTuple):
    """A warning, with the object to blame and the remedy."""

    kind: Kind
    culprit: object
    message: str
    fix: str


@contextlib.contextmanager
def without_prints_or_breakpoints() -> Iterator[None]:
    """Suppresses prints and breakpoints, which are meant for the run that follows."""
    with (
        contextlib.redirect_stdout(io.StringIO()),
        patch("sys.breakpointhook"),
        patch("pdb.Pdb.set_trace"),
    ):
        yield


def preflight(
    config: Config, samples: Samples, device: torch.device, seconds: float = math.inf
) -> list[Caution]:
    """Runs the objective on a few training samples, and returns what to warn about."""
    objective = None
    with without_prints_or_breakpoints(), contextlib.suppress(Exception):
        objective = build_objective(config)
    if objective is None:  # fail again, with the prints and breakpoints that lead up to the fault
        objective = build_objective(config)
    with without_prints_or_breakpoints():
        cautions = [*_left_in_eval_mode(objective), *_untrained_parameter(objective)]
        cautions += _whole_batch_of_one(config, objective)
        if "split" in config.check.skip:
            return cautions
        with contextlib.suppress(Exception):  # some modules, such as weight_norm's, refuse
            objective = copy.deepcopy(objective)  # a cached factory shares its module with the run
        probe = SplitProbe(config, objective, samples, device, seconds)
        cautions += _unseeded_dataset(probe)
        if state := _unsaved_state(objective, probe):
            return cautions + state  # it would upset the other tests
        if config.batch_size > 1 and config.micro_batch_size is None:
            cautions += _split_dependent_layers(config, objective, probe)
        if config.batch_size > 1:
            cautions += _loss_is_not_a_mean(config, objective, probe) or _metric_is_not_a_mean(
                config, probe
            )
    if probe.ran_out:
        message = (
            "There was too little memory or time to test whether the split changes the result."
        )
        fix = "Run `check`, or set check.skip=[split]."
        cautions += [Caution("memory", objective, message, fix)]
    return cautions


def _left_in_eval_mode(objective: Objective) -> list[Caution]:
    """Finds a module that trains in eval mode. A lone BatchNorm layer is taken as intended."""
    trained = {weight for weights in parameters_by_phase(objective).values() for weight in weights}
    for name, module in objective.named_modules():
        trains = any(weight.requires_grad and weight in trained for weight in module.parameters())
        on_purpose = isinstance(module, _BatchNorm) and module is not objective.model
        if trains and not module.training and not on_purpose:
            message = (
                f"`{name or 'objective'}` trains in eval mode, so its dropout is off and its "
                "BatchNorm is frozen. from_pretrained leaves a model like that."
            )
            fix = "Call .train() on it where you build it."
            return [Caution("eval_mode", module, message, fix)]
    return []


def _untrained_parameter(objective: Objective) -> list[Caution]:
    trained = {weight for weights in parameters_by_phase(objective).values() for weight in weights}
    for name, weight in objective.named_parameters():
        if weight.requires_grad and weight not in trained:
            fix = "List its module in phases(), or freeze it with requires_grad_(False)."
            return [Caution("untrained", objective, f"No phase trains `{name}`.", fix)]
    return []


def _whole_batch_of_one(config: Config, objective: Objective) -> list[Caution]:
    if config.val_batch_size != 1 or not wants_whole_batch(objective):
        return []
    message = "In validation the whole_batch loss gets one sample, and none to compare it with."
    return [Caution("whole_batch", objective, message, "Set val_batch_size=null, or a larger one.")]


def _unsaved_state(objective: Objective, probe: SplitProbe) -> list[Caution]:
    if name := probe.find_changed_parameter():
        message = f"The forward pass changes `{name}`, so the result depends on the device count."
        fix = "Change parameters once in each step, in a callback's on_train_batch_end."
        return [Caution("changed_parameter", objective.model, message, fix)]
    if state := probe.find_unsaved_state():
        message = (
            f"The objective or data.collate changes {state} with each pass, and no checkpoint "
            "holds it. So the result depends on the device count and on any interruption."
        )
        fix = (
            "Draw from the global generators. Count steps in a persistent buffer, and set "
            "micro_batch_size."
        )
        return [Caution("unsaved_state", objective.model, message, fix)]
    return []


def _metric_is_not_a_mean(config: Config, probe: SplitProbe) -> list[Caution]:
    metrics = build_metrics(config)
    if (name := probe.find_metric_that_depends_on_the_split(metrics)) is None:
        return []
    message = f"The metric {name} is not a mean over samples, so it depends on the device count."
    return [Caution("metric_mean", metrics[name], message, "Make it a torchmetrics Metric.")]


def _unseeded_dataset(probe: SplitProbe) -> list[Caution]:
    if not probe.finds_unseeded_samples():
        return []
    message = (
        "data.train gives different samples under one seed, so the result depends on the devices, "
        "the workers and any interruption."
    )
    fix = "Draw from torch's, numpy's or Python's global generator, which each sample reseeds."
    return [Caution("own_generator", probe.samples.dataset, message, fix)]


def _split_dependent_layers(
    config: Config, objective: Objective, probe: SplitProbe
) -> list[Caution]:
    """Finds dropout, BatchNorm and other state whose effect depends on the micro-batches."""
    causes: dict[str, str] = {}
    for name, layer in objective.named_modules():
        if isinstance(layer, _DropoutNd) and layer.training and layer.p > 0:
            causes.setdefault("dropout", f"dropout (`{name}`)")
        elif isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None):
            synchronised = config.trainer.sync_batchnorm or isinstance(layer, nn.SyncBatchNorm)
            if not synchronised or config.trainer.accumulate_grad_batches > 1:
                causes.setdefault("BatchNorm", f"BatchNorm (`{name}`)")
    if "dropout" not in causes and probe.finds_noise():
        causes["noise"] = "random numbers, such as dropout's, in the objective or in data.collate"
    if name := probe.find_updated_buffer():
        causes["buffer"] = f"a buffer that each forward pass updates (`{name}`)"
    if not causes:
        return []
    message = (
        "The result depends on how devices and accumulation split the batch, because of "
        f"{' and '.join(causes.values())}."
    )
    alternative = ""
    if list(causes) == ["BatchNorm"]:
        alternative = ", or trainer.sync_batchnorm=true without accumulation"
    return [Caution("split", objective.model, message, f"{SPLIT_REMEDY}{alternative}.")]


def _loss_is_not_a_mean(config: Config, objective: Objective, probe: SplitProbe) -> list[Caution]:
    if (losses := probe.find_loss_that_depends_on_the_split()) is None:
        return []
    depends_on = "micro_batch_size" if config.micro_batch_size else "the device count"
    message = (
        f"The result depends on {depends_on}, because the loss of a batch ({losses[0]:.6g}) is not "
        f"the mean of its parts' losses ({losses[1]:.6g})."
    )
    fix = (
        "If it is a mean over tokens or weights, give it a count(). If it compares samples, or "
        "adds up means over different things, set whole_batch = True on it. If it is a sum, take "
        "the mean. To accept this, set micro_batch_size and check.skip=[split]."
    )
    return [Caution("loss_mean", objective.loss or objective, message, fix)]
