"""Tries the metrics before the first step, so that a broken one does not cost any training."""

import contextlib
import copy
import time
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device

from ...failures import InputError
from ..building.parts import build_objective
from ..config import Config
from ..config.targets import LIBRARIES
from ..training.devices.group import Group
from ..training.devices.layout import Layout
from ..training.loading.validation_batches import validation_rows
from ..training.parts import Parts
from ..training.randomness.global_state import restoring_global_state
from ..training.scoring.metric_scores import MetricScores
from ..training.step.calling import Output
from .probe import Probe, device_and_seconds, inconclusive_on_error, without_prints_or_breakpoints

METRIC_SECONDS = 30


@restoring_global_state()  # so that rank 0's generators stay like the others'
def try_metrics(config: Config, layout: Layout, parts: Parts) -> None:
    """Scores one batch, and more for a metric that cannot compute yet, such as R2 of one sample."""
    if not (parts.metrics and config.trainer.num_sanity_val_steps):
        return
    pending = {
        name: MetricScores({name: each}, layout.device) for name, each in parts.metrics.items()
    }
    samples, deadline = 0, time.monotonic() + METRIC_SECONDS
    for part, _, prediction in _outputs(config, layout, parts):
        samples += part.rows
        # Under fsdp the objective has run on the CPU.
        prediction, target = move_data_to_device((prediction, part.target), layout.device)
        for name, scores in list(pending.items()):
            with _blaming(name, parts.metrics[name]), torch.no_grad():
                scores.add(prediction, target, part.rows)
                try:
                    scores.compute(Group())
                    del pending[name]
                except Exception:
                    if samples == len(parts.val["val"]):
                        raise
        if not pending or time.monotonic() > deadline:
            return


def _outputs(config: Config, layout: Layout, parts: Parts) -> Iterator[Output]:
    """Yields validation outputs from a copy of the objective, so that the run is not affected."""
    with without_prints_or_breakpoints():
        try:
            objective = copy.deepcopy(parts.objective)
        except Exception:  # some modules, such as weight_norm's, refuse
            objective = build_objective(config)
        probe = Probe(config, objective, parts.val["val"], *device_and_seconds(config, layout))
    phase, size = list(objective.eval().phases())[-1], validation_rows(config)
    for start in range(0, len(parts.val["val"]), size):
        with without_prints_or_breakpoints():
            probe.use_samples(list(range(start, min(start + size, len(parts.val["val"])))))
            outputs = inconclusive_on_error(Probe.run)(probe, phase, [probe.whole])
        if outputs is None:
            return
        yield outputs[0]


@contextlib.contextmanager
def _blaming(name: str, metric: Any) -> Iterator[None]:
    """Reports a library metric's error as a config error. The user's own keeps its traceback."""
    try:
        with warnings.catch_warnings(action="ignore"):  # they would be about so few samples
            yield
    except Exception as error:
        if type(metric).__module__.partition(".")[0] not in LIBRARIES:
            raise
        reason = str(error).partition("\n")[0]
        raise InputError(f"metrics.{name} cannot score the validation data: {reason}") from None
