"""Validation scores in which every sample counts once."""

import copy
import warnings
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from .group import Group


class Scores:
    """A metric is one of torchmetrics', or any callable that gives a mean over samples."""

    def __init__(self, metrics: dict[str, Any], device: torch.device) -> None:
        self.metrics = copy.deepcopy(metrics)
        for metric in self.metrics.values():
            if isinstance(metric, nn.Module):
                metric.to(device)
        self.sums: dict[str, Any] = defaultdict(float)

    def add(self, sums: dict[str, Tensor], rows: int, prediction: Any, target: Any) -> None:
        """With no rows, it only learns the names: all ranks must agree on them."""
        sums = dict(sums)
        for name, metric in self.metrics.items():
            if not isinstance(metric, Metric | MetricCollection):
                sums[name] = metric(prediction, target).double() * rows
            elif rows:
                metric.update(prediction, target)
        self.sums["samples"] += rows
        for name, value in sums.items():
            self.sums[name] += value.double() if rows else 0.0

    def compute(self, group: Group) -> dict[str, float]:
        local = torch.tensor([float(value) for value in self.sums.values()], dtype=torch.float64)
        sums = dict(zip(self.sums, group.sum(local).tolist(), strict=True))
        samples = int(sums.pop("samples"))
        scores = {"samples": samples} | {name: value / samples for name, value in sums.items()}
        self.sums.clear()
        for name, metric in self.metrics.items():
            if isinstance(metric, Metric | MetricCollection):
                with warnings.catch_warnings():  # a rank may have had no sample
                    warnings.filterwarnings("ignore", ".*was called before the ``update``")
                    scores |= _numbers(name, metric.compute())
                metric.reset()
        return scores


def _numbers(name: str, result: Any) -> dict[str, float]:
    if isinstance(result, Tensor) and result.numel() == 1:
        return {name: float(result)}
    parts = result.items() if isinstance(result, dict) else enumerate(result)
    return {k: v for part, value in parts for k, v in _numbers(f"{name}_{part}", value).items()}
