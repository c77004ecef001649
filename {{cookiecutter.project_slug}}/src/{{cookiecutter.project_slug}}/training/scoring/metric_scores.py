"""The config's metrics over a validation set, in which every sample counts once."""

import copy
import warnings
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import nn
from torchmetrics import Metric, MetricCollection

from ...counting import count_items
from ...errors import InputError
from ..devices.group import Group
from ..step.calling import as_number
from .means import Means


class MetricScores:
    """A metric is one of torchmetrics', or any callable that gives a mean."""

    def __init__(self, metrics: dict[str, Any], device: torch.device) -> None:
        self.metrics, self.device = copy.deepcopy(metrics), device
        for metric in self.metrics.values():
            if isinstance(metric, nn.Module):
                metric.to(device)
        self.means = Means()
        self.has_samples = False

    def add(self, prediction: Any, target: Any, rows: int) -> None:
        self.has_samples = True
        for name, metric in self.metrics.items():
            if is_torchmetric(metric):
                metric.update(prediction, target)
            else:
                mean = as_number(metric(prediction, target), f"metrics.{name}")
                count = count_items(metric, target)
                self.means.add({name: mean}, rows if count is None else float(count))

    def compute(self, group: Group) -> dict[str, float]:
        """The scores over all ranks. Every rank must call it."""
        scores = self.means.compute(group)
        for name, metric in self.metrics.items():
            if is_torchmetric(metric):
                if group.size > 1:
                    self._merge_ranks(metric, group)
                with warnings.catch_warnings():  # this rank may have had no sample
                    warnings.filterwarnings("ignore", ".*was called before the ``update``")
                    scores |= _numbers(name, metric.compute())
        return scores

    def _merge_ranks(self, metric: nn.Module, group: Group) -> None:
        """torchmetrics' own all-gather hangs or aborts if the ranks saw unequal batches."""
        parts = [part for part in metric.modules() if isinstance(part, Metric)]
        own = [part.metric_state for part in parts] if self.has_samples else None
        ranks = [states for states in group.all_gather(own) if states is not None]
        for part, *states in zip(parts, *move_data_to_device(ranks, self.device), strict=True):
            part.distributed_available_fn = lambda: False
            for name, reduce in part._reductions.items():
                values = [state[name] for state in states]
                if isinstance(values[0], list):
                    merged: Any = [item for of_rank in values for item in of_rank]
                    setattr(part, name, reduce(merged) if reduce and merged else merged)
                else:
                    setattr(
                        part, name, reduce(torch.stack(values)) if reduce else torch.stack(values)
                    )


def is_torchmetric(metric: Any) -> bool:
    return isinstance(metric, Metric | MetricCollection)


def source_of(score: str, metrics: dict[str, Any]) -> str | None:
    """The metric that gives a score. One with several values names them after itself: r2_0."""
    return max((name for name in metrics if f"{score}_".startswith(f"{name}_")), default=None)


def higher_is_better(score: str, metrics: dict[str, Any]) -> bool:
    if (name := source_of(score, metrics)) is None:
        return False
    if not isinstance(metrics[name], MetricCollection):
        return bool(getattr(metrics[name], "higher_is_better", False))
    members = {f"{name}_{key}": member for key, member in metrics[name].items()}
    if source_of(score, members):
        return higher_is_better(score, members)
    directions = {bool(member.higher_is_better) for member in members.values()}
    if len(directions) > 1:
        raise InputError(
            f"checkpoint.monitor={score} is none of {', '.join(members)}. "
            "If one of them gives it, set checkpoint.mode to min or max."
        )
    return directions.pop()


def _numbers(name: str, result: Any) -> dict[str, float]:
    if not isinstance(result, dict | list | tuple) and torch.as_tensor(result).numel() == 1:
        return {name: float(result)}
    parts = result.items() if isinstance(result, dict) else enumerate(result)
    return {k: v for part, value in parts for k, v in _numbers(f"{name}_{part}", value).items()}
