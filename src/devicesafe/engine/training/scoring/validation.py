"""Turns the outputs of a validation into scores."""

import math
from collections.abc import Collection
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from ....failures import InputError, suggest
from ..devices.group import Group
from ..loading.samples import Samples
from ..step.means import Means
from .metric_scores import MetricScores


class Validation(Callback):
    """Accumulates loss terms and metrics, and keeps the latest scores and preview images.

    It runs before the user's callbacks, so that they can monitor its scores.
    """

    def __init__(
        self,
        samples: Samples,
        metrics: dict[str, Any],
        group: Group,
        monitors: dict[str, str] | None = None,
    ) -> None:
        self.dataset, self.expected_samples = samples.dataset, len(samples)
        self.metrics, self.group = metrics, group
        self.monitors = monitors or {}
        self.scores: dict[str, float] = {}
        self.baseline: dict[str, float] = {}
        self.preview: list[Tensor] = []

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.terms, self.samples = Means(), 0
        self.model_scores = MetricScores(self.metrics, module.device)
        self.baseline_scores = MetricScores(self.metrics, module.device)

    def on_validation_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, *_: Any
    ) -> None:
        for part, terms, prediction in outputs["outputs"]:
            if part.stand_in:
                continue
            self.terms.add(terms, part.weight * outputs["count"])
            input, target = part.unrounded or (part.input, part.target)
            self.model_scores.add(prediction, target, part.rows)
            if hasattr(self.dataset, "baseline"):
                self.baseline_scores.add(self.dataset.baseline(input), target, part.rows)
            if self.samples == 0 and hasattr(self.dataset, "preview"):
                self.preview = self.dataset.preview(part.input, prediction, part.target)
            self.samples += part.rows

    def on_validation_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        samples = sum(self.group.all_gather(self.samples))
        if samples != self.expected_samples:
            raise RuntimeError("validation ended early: a callback or metric raised StopIteration")
        metrics = self.model_scores.compute(self.group)
        self.scores = {"samples": samples, "loss": math.nan}
        for name, mean in self.terms.compute(self.group).items():
            taken = name == "samples" or name in metrics
            self.scores[f"loss_{name}" if taken else name] = mean
        self.scores |= metrics
        if hasattr(self.dataset, "baseline"):
            self.baseline = self.baseline_scores.compute(self.group)
        for name, score in self.scores.items():  # for callbacks such as EarlyStopping
            module.log(f"val/{name}", float(score), logger=False)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        for monitor, callback in self.monitors.items():
            require_logged(monitor, callback, trainer.callback_metrics)


def require_logged(monitor: str, callback: str, names: Collection[str]) -> None:
    if monitor not in names:
        hint = suggest(monitor, names)
        raise InputError(f"{callback} monitors {monitor}, which nothing logs. {hint}")
