"""Calls the user's objective on micro-batches, and checks what it returns."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ....failures import InputError
from ..devices.group import Group
from ..loading.batches import MicroBatch
from .objective import Objective
from .whole_batch import WholeBatch


class Output(NamedTuple):
    """What the objective returned for one micro-batch."""

    micro_batch: MicroBatch
    terms: dict[str, Tensor | float]  # means, with their total under "loss"
    prediction: Any

    @property
    def loss(self) -> Tensor:
        return torch.as_tensor(self.terms["loss"])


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
    if micro_batch.weight:
        # Every term is weighted as a mean. Sums must add up, so they cancel their weight here.
        for name in terms.keys() & summed_terms(objective).get(phase, ()):
            terms[name] = terms[name] / micro_batch.weight
    return Output(micro_batch, terms, prediction)


def summed_terms(objective: nn.Module) -> dict[str, set[str]]:
    """For each phase, the terms that the preflight has found to be sums over the samples."""
    return vars(objective).get("summed_terms", {})


def weigh(objective: Objective, micro_batches: list[MicroBatch], size: int, group: Group) -> float:
    """Sets each micro-batch's `weight`: its share of the items that the loss averages over.

    Returns the number of those items in the whole batch, over all ranks.
    """
    counts = [_count(objective, micro_batch) for micro_batch in micro_batches]
    total = float(size)
    if counts[0] is not None:
        total = float(group.sum(torch.tensor(counts, dtype=torch.float64).sum()))
    for micro_batch, count in zip(micro_batches, counts, strict=True):
        items = micro_batch.rows if count is None else count
        micro_batch.weight = items / total if total else 0.0
    return total


def _count(objective: Objective, micro_batch: MicroBatch) -> float | None:
    """The objective's count, or None for the samples. Reading a count waits for the GPU."""
    summed = summed_terms(objective)
    if summed and all("loss" in terms for terms in summed.values()):
        return None
    count = objective.count(micro_batch.input, micro_batch.target)
    if count is None:
        return None
    number = float(as_number(count, "count()"))
    if not number >= 0:
        raise InputError(f"count() must give 0 or more, not {number}.")
    return 0.0 if micro_batch.stand_in else number


def as_number(value: Any, source: str) -> Tensor | float:
    """The value as a scalar tensor or a float. `source` names it in the error."""
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.reshape(()) if value.dim() else value
    if isinstance(value, Real):
        return float(value)
    found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
    raise InputError(f"{source} must give one number, not {found}.")
