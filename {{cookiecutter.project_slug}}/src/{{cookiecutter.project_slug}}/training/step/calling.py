"""Calls the user's objective on micro-batches, and checks what it returns."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...errors import InputError
from ...objective import Objective
from ..devices.group import Group
from ..loading.batches import MicroBatch
from .whole_batch import WholeBatch


class Output(NamedTuple):
    micro_batch: MicroBatch
    terms: dict[str, Tensor | float]  # means, with their total under "loss"
    prediction: Any

    @property
    def loss(self) -> Tensor:
        return torch.as_tensor(self.terms["loss"])

    def without_graph(self) -> "Output":
        """What a training step keeps for its logs."""
        terms = {k: v.detach() if isinstance(v, Tensor) else v for k, v in self.terms.items()}
        return Output(self.micro_batch, terms, None)


def call_objective(
    objective: nn.Module, micro_batch: MicroBatch, phase: str, whole_batch: WholeBatch
) -> Output:
    try:
        with whole_batch.running(micro_batch):
            result = objective(micro_batch.input, micro_batch.target, phase)
    except StopIteration as error:  # Lightning would take it for the end of the data
        raise RuntimeError(
            "the objective raised StopIteration. Under dp, next(self.parameters()) does that: "
            "take the device and dtype from the input."
        ) from error
    if not isinstance(result, tuple) or len(result) != 2:
        raise InputError("the objective's forward must return a pair: (loss, prediction).")
    loss, prediction = result
    means = loss if isinstance(loss, Mapping) else {"loss": loss}
    if "loss" not in means:
        raise InputError('a loss that is a dict must hold its total under "loss".')
    terms = {str(name): as_number(mean, f"the loss term {name!r}") for name, mean in means.items()}
    return Output(micro_batch, terms, prediction)


def weigh(objective: Objective, micro_batches: list[MicroBatch], size: int, group: Group) -> float:
    """Sets each micro-batch's share of the loss, and returns the count of the whole batch."""
    counts = [_count(objective, part) for part in micro_batches]
    total = float(size)
    if counts[0] is not None:
        total = float(group.sum(torch.tensor(counts, dtype=torch.float64).sum()))
    for part, count in zip(micro_batches, counts, strict=True):
        part.weight = (part.rows if count is None else count) / total if total else 0.0
    return total


def _count(objective: Objective, micro_batch: MicroBatch) -> float | None:
    """What the micro-batch's loss is a mean over, if not its samples. This waits for the GPU."""
    count = objective.count(micro_batch.input, micro_batch.target)
    if count is None:
        return None
    number = float(as_number(count, "count()"))
    if not number >= 0:
        raise InputError(f"count() must give 0 or more, not {number}.")
    return 0.0 if micro_batch.stand_in else number


def as_number(value: Any, source: str) -> Tensor | float:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.reshape(()) if value.dim() else value
    if isinstance(value, Real):
        return float(value)
    found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
    raise InputError(f"{source} must give one number, not {found}.")
