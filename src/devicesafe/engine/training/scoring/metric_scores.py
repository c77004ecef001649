"""Computes the config's metrics over a validation set, counting every sample once."""

import copy
import warnings
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map
from torchmetrics import Metric, MetricCollection

from ..devices.group import Group
from ..step.calling import as_number
from ..step.counting import count_items
from ..step.means import Means


class MetricScores:
    """Accumulates metrics. Each is a torchmetrics Metric, or any callable that returns a mean."""

    def __init__(self, metrics: dict[str, Any], device: torch.device) -> None:
        self.metrics, self.device = copy.deepcopy(metrics), device
        for metric in self.metrics.values():
            if isinstance(metric, nn.Module):
                metric.to(device)
        self.means = Means()
        self.has_samples = False

    def add(self, prediction: Any, target: Any, rows: int) -> None:
        self.has_samples = True
        prediction, target = _at_least_float32(prediction), _at_least_float32(target)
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
                    scores |= _flatten_result(name, metric.compute())
        return scores

    def _merge_ranks(self, metric: nn.Module, group: Group) -> None:
        """All-gathers a metric's state. torchmetrics' sync fails if ranks saw unequal batches."""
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
                    stacked = torch.stack(values)
                    setattr(part, name, reduce(stacked) if reduce else stacked)


def is_torchmetric(metric: Any) -> bool:
    return isinstance(metric, Metric | MetricCollection)


def source_of(score: str, metrics: dict[str, Any]) -> str | None:
    """Returns the name of the metric that gives `score`, such as r2 for r2_0."""
    return max((name for name in metrics if f"{score}_".startswith(f"{name}_")), default=None)


def higher_is_better(score: str, metrics: dict[str, Any]) -> bool | None:
    """Asks the metric behind `score` for its direction. None if it does not say."""
    if (name := source_of(score, metrics)) is None:
        return False  # a loss
    metric = metrics[name]
    if not isinstance(metric, MetricCollection):
        is_torchs_loss = type(metric).__module__ == nn.L1Loss.__module__
        return getattr(metric, "higher_is_better", False if is_torchs_loss else None)
    members = {f"{name}_{key}": member for key, member in metric.items()}
    if source_of(score, members):
        return higher_is_better(score, members)
    directions = {member.higher_is_better for member in members.values()}
    return directions.pop() if len(directions) == 1 else None


def _at_least_float32(value: Any) -> Any:
    """Widens 16-bit tensors, in which a metric's own sums and squares would lose most digits."""

    def is_narrow(leaf: Any) -> bool:
        return isinstance(leaf, torch.Tensor) and leaf.dtype in (torch.float16, torch.bfloat16)

    if not any(map(is_narrow, tree_leaves(value))):
        return value
    return tree_map(lambda leaf: leaf.float() if is_narrow(leaf) else leaf, value)


def _flatten_result(name: str, result: Any) -> dict[str, float]:
    """Flattens a metric's result into floats, named like `iou_0` and `iou_1` if it has several."""
    if not isinstance(result, dict | list | tuple) and torch.as_tensor(result).numel() == 1:
        return {name: float(result)}
    parts = result.items() if isinstance(result, dict) else enumerate(result)
    numbers: dict[str, float] = {}
    for part, value in parts:
        numbers |= _flatten_result(f"{name}_{part}", value)
    return numbers
