"""Gives a loss with `whole_batch = True` the arguments of all micro-batches, with gradients.

Each micro-batch calls the loss on the whole batch, in which only its own rows carry a gradient.
Summed over the micro-batches, that is the whole batch's gradient. The other rows come from an
all-gather. A process with several micro-batches first runs them all without gradients, to collect
their rows.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from torch.utils.hooks import RemovableHandle

from ....failures import InputError
from ..devices.group import Group
from ..loading.batches import MicroBatch


class WholeBatchError(InputError):
    """The arguments of a whole-batch loss cannot be joined."""


def whole_batch_losses(module: nn.Module) -> list[nn.Module]:
    """The outermost modules with `whole_batch`. Those inside them get the whole batch anyway."""
    found = []
    for child in module.children():
        if getattr(child, "whole_batch", False):
            found.append(child)
        else:
            found += whole_batch_losses(child)
    return list(dict.fromkeys(found))


def install_hooks(objective: nn.Module) -> list[RemovableHandle]:
    hook, losses = torch.compiler.disable(_replace_arguments), whole_batch_losses(objective)
    return [loss.register_forward_pre_hook(hook, with_kwargs=True) for loss in losses]


class Rows(NamedTuple):
    """The arguments that one micro-batch gave to one call of a loss."""

    positions: range
    arguments: list[Any]


class WholeBatch:
    """The arguments of the whole-batch losses, in one phase of one step."""

    def __init__(self, size: int, group: Group) -> None:
        self.size, self.group = size, group
        self.calls: dict[int, list[Rows]] = defaultdict(list)  # an objective may make several
        self.is_collecting = self.is_collected = False

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Run every micro-batch of this process in here, and discard the losses."""
        self.is_collecting = True
        yield
        self.is_collecting, self.is_collected = False, True
        self.calls = {call: self._all_gather(self.calls[call]) for call in sorted(self.calls)}

    @contextlib.contextmanager
    def running(self, micro_batch: MicroBatch) -> Iterator[None]:
        token = _running.set(_Running(self, micro_batch))
        try:
            yield
        finally:
            _running.reset(token)

    def arguments(self, call: int, micro_batch: MicroBatch, own: list[Any]) -> list[Any]:
        """What the loss gets in place of one micro-batch's own arguments."""
        if not self.is_collected:
            detached = tree_map_only(Tensor, Tensor.detach, own)
            collected = self.calls[call]  # a stand-in adds no rows, but still all-gathers this call
            if micro_batch.rows:
                collected.append(Rows(micro_batch.positions, detached))
            if self.is_collecting:  # the loss may need more rows than a micro-batch has
                return [_repeat(value, len(micro_batch.positions), self.size) for value in own]
            self.calls[call] = self._all_gather(self.calls[call])
        parts = self.calls.get(call, [])
        complete = sum(len(part.positions) for part in parts) == self.size
        if not complete or any(len(part.arguments) != len(own) for part in parts):
            raise WholeBatchError(
                "every micro-batch must call a whole_batch loss with the same arguments. "
                "Stack or pad a list of tensors that has one for each sample."
            )
        return [self._join(index, value, parts, micro_batch) for index, value in enumerate(own)]

    def _all_gather(self, parts: list[Rows]) -> list[Rows]:
        return [part for of_rank in self.group.all_gather(parts) for part in of_rank]

    def _join(self, index: int, own: Any, parts: list[Rows], micro_batch: MicroBatch) -> Any:
        """Joins one argument of all micro-batches, in the order of the batch."""
        values = {part.positions: part.arguments[index] for part in parts}
        if not all(has_rows(value, len(positions)) for positions, value in values.items()):
            first, *others = values.values()
            is_one_value = not isinstance(first, Tensor) or first.numel() == 1
            if is_one_value and all(_equal(first, other) for other in others):
                return own  # such as a temperature
            raise WholeBatchError(
                "each argument of a whole_batch loss must have one row for each sample, "
                "or be one number that is the same in every micro-batch. Keep other tensors, such "
                "as prototypes, in the loss module."
            )
        if not isinstance(own, Tensor):
            by_position: dict[int, Any] = {}
            for positions, items in values.items():
                by_position.update(zip(positions, items, strict=True))
            return type(own)(by_position[position] for position in range(self.size))
        if len({value.shape[1:] for value in values.values()}) > 1:
            raise WholeBatchError(
                "a whole_batch loss got tensors whose shape differs between micro-batches. "
                "Pad them to one fixed size."
            )
        values[micro_batch.positions] = _undo_weight(own, micro_batch)
        whole = own.new_empty(self.size, *own.shape[1:])
        for positions, value in values.items():
            whole[positions.start : positions.stop : positions.step] = value.to(own.device)
        return whole


@dataclass
class _Running:
    whole_batch: WholeBatch
    micro_batch: MicroBatch
    calls: int = 0


# A context variable, because each of DataParallel's threads runs another micro-batch.
_running: ContextVar[_Running | None] = ContextVar("running", default=None)


def running_micro_batch() -> MicroBatch | None:
    running = _running.get()
    return running.micro_batch if running else None


def _replace_arguments(loss: nn.Module, args: tuple, kwargs: dict) -> Any:
    """The forward pre-hook that swaps a micro-batch's arguments for the whole batch's."""
    if (running := _running.get()) is None:
        return None
    running.calls += 1
    own, structure = tree_flatten((args, kwargs), is_leaf=is_plain_list)
    whole = running.whole_batch.arguments(running.calls, running.micro_batch, own)
    return tree_unflatten(whole, structure)


def _undo_weight(rows: Tensor, micro_batch: MicroBatch) -> Tensor:
    """Divides the rows' gradient by the micro-batch's weight, since no other pass adds to it."""
    if not rows.requires_grad or micro_batch.stand_in:
        return rows
    if not micro_batch.weight:
        raise WholeBatchError("with a whole_batch loss, count() must not be 0 for a micro-batch.")
    rows = rows.view_as(rows)
    rows.register_hook(lambda gradient: None if gradient is None else gradient / micro_batch.weight)
    return rows


def _repeat(value: Any, rows: int, size: int) -> Any:
    """Repeats the rows of a tensor or a list until there are `size`."""
    if rows == size or not has_rows(value, rows):
        return value
    indices = [position % rows for position in range(size)]
    return value[indices] if isinstance(value, Tensor) else type(value)(value[i] for i in indices)


def is_plain_list(value: Any) -> bool:
    """A list without tensors, such as the samples' names."""
    is_list = type(value) in (list, tuple)
    return is_list and not any(isinstance(leaf, Tensor) for leaf in tree_leaves(value))


def has_rows(value: Any, rows: int) -> bool:
    has_length = value.dim() > 0 if isinstance(value, Tensor) else is_plain_list(value)
    return has_length and len(value) == rows


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.shape == other.shape and one.cpu().allclose(other.cpu(), equal_nan=True)
    return bool(one == other)
