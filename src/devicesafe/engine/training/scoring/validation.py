"""Turns the outputs of a validation into scores."""

import math
from collections.abc import Collection
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from ....failures import InputError, suggest
from ..devices.group import Group
from ..lightning_module.objective import ModuleObjective
from ..lightning_module.scores import ModuleScores
from ..loading.batches import Batch
from ..loading.samples import Samples
from ..step.means import Means
from .metric_scores import MetricScores


class SetScores:
    """Accumulates the loss terms and the metrics of one set, and keeps its preview images."""

    def __init__(
        self, dataset: Any, metrics: dict[str, Any], group: Group, device: torch.device
    ) -> None:
        self.dataset, self.group = dataset, group
        self.terms, self.samples = Means(), 0
        self.model_scores = MetricScores(metrics, device)
        self.baseline_scores = MetricScores(metrics, device)
        self.baseline: dict[str, float] = {}
        self.preview: list[Tensor] = []

    def begin(self, batch: Batch) -> None:
        pass

    def add(self, batch: Batch, outputs: Any) -> None:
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

    def finish(self) -> dict[str, float]:
        metrics = self.model_scores.compute(self.group)
        scores = {"samples": sum(self.group.all_gather(self.samples)), "loss": math.nan}
        for name, mean in self.terms.compute(self.group).items():
            taken = name == "samples" or name in metrics
            scores[f"loss_{name}" if taken else name] = mean
        if hasattr(self.dataset, "baseline"):
            self.baseline = self.baseline_scores.compute(self.group)
        return scores | metrics


class Validation(Callback):
    """Scores one set after the other, and keeps the latest scores and preview images.

    It runs before the user's callbacks, so that they can monitor its scores.
    """

    def __init__(
        self,
        sets: dict[str, Samples],
        metrics: dict[str, Any],
        group: Group,
        monitors: dict[str, str] | None = None,
    ) -> None:
        self.sets, self.metrics, self.group = sets, metrics, group
        self.monitors = monitors or {}
        self.scores: dict[str, float] = {"samples": 0}  # such as loss, and night/loss
        self.columns: dict[str, float] = {}  # as they are logged: val/loss, and night/loss
        self.baseline: dict[str, float] = {}
        self.preview: list[Tensor] = []

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.scores, self.columns, self.finished_sets = {}, {}, 0
        self.name: str | None = None

    def on_validation_batch_start(
        self, trainer: Trainer, module: Any, batch: Batch, *_: Any
    ) -> None:
        if batch.place.set_name != self.name:
            self._finish_set()
            self.name, self.current = batch.place.set_name, self._start_set(module, batch)
        self.current.begin(batch)

    def on_validation_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Batch, *_: Any
    ) -> None:
        self.current.add(batch, outputs)

    def on_validation_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._finish_set()
        if self.finished_sets != len(self.sets):
            raise RuntimeError("validation ended early: a callback or metric raised StopIteration")
        for name, score in self.columns.items():  # for callbacks such as EarlyStopping
            module.log(name, float(score), logger=False)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        for monitor, callback in self.monitors.items():
            require_logged(monitor, callback, trainer.callback_metrics)

    def _start_set(self, module: Any, batch: Batch) -> SetScores | ModuleScores:
        if isinstance(module.objective, ModuleObjective):
            return ModuleScores(module.objective, self.group, module.trainer, batch.place.set_name)
        dataset = self.sets[batch.place.set_name].dataset
        return SetScores(dataset, self.metrics, self.group, module.device)

    def _finish_set(self) -> None:
        if self.name is None:
            return
        scores, prefix = self.current.finish(), "" if self.name == "val" else f"{self.name}/"
        self.finished_sets += scores["samples"] == len(self.sets[self.name])
        self.scores |= {prefix + name: score for name, score in scores.items()}
        self.baseline |= {prefix + name: score for name, score in self.current.baseline.items()}
        own_names = () if prefix else getattr(self.current, "own_names", ())
        self.columns |= {n if n in own_names else f"{self.name}/{n}": scores[n] for n in scores}
        self.preview = self.preview if prefix else self.current.preview


def require_logged(monitor: str, callback: str, names: Collection[str]) -> None:
    if monitor not in names:
        hint = suggest(monitor, names)
        raise InputError(f"{callback} monitors {monitor}, which nothing logs. {hint}")
