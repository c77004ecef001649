"""Arguments that DataParallel cuts wrongly, and outputs that it joins wrongly.

One device running the same chunks shares these faults, so here the reference is the whole batch.
Values may depend on the split, which is legal. Only what proves a wrong cut or join is a fault.
"""

import contextlib
import inspect
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from ..places import Place
from .report import Fault
from .source import first_use, return_line
from .state import Snapshot, all_same, contents, frozen, tensors_of, unsimulated
from .tracing import View
from .trial import Batch, Trial, seed


class Evaluation(NamedTuple):
    rows: int
    outputs: dict[str, Any]  # by the expression that reaches each
    views: list[View]


def miscut_argument(trial: Trial, start: Snapshot) -> Fault | None:
    """Cutting by samples reproduces the whole batch's output, and DataParallel's cut does not."""
    batch = trial.batch(0)
    rows = len(tensors_of(batch)[0])
    with contextlib.suppress(Exception):  # no proof, and the other runs report what raises
        arguments = inspect.signature(trial.module.forward).bind(*batch.args, **batch.kwargs)
        odd = [
            (name, leaf)
            for name, value in arguments.arguments.items()
            for leaf in tree_leaves(value, partial(_is_per_sample, rows=rows))
            if isinstance(leaf, Tensor) != _is_per_sample(leaf, rows)
        ]
        if rows < 2 or not odd:
            return None
        whole = _evaluate(trial, start, batch).outputs
        cuts = (_halves(batch, rows, second_dimension) for second_dimension in (False, True))
        if not any(_reproduces(trial, start, halves, whole) for halves in cuts):
            return None
        if _reproduces(trial, start, batch.split(trial.gpus, 0), whole):
            return None
        name, leaf = odd[0]
        if isinstance(leaf, Tensor):
            message = f"DataParallel cuts `{name}` along dimension 0, which is not its batch."
            fix = "Pass it with the batch first, make it a buffer, or build it in forward."
        else:
            message = f"The argument `{name}` is a list, so each replica gets all samples' items."
            fix = "Pass it as a tensor, which DataParallel cuts with the batch."
        return Fault(first_use(trial.module, name), message, fix)
    return None


def misjoined_output(trial: Trial, start: Snapshot) -> Fault | None:
    """An output that follows the batch, but not along the dimension that DataParallel joins."""
    batch = trial.batch(0)
    if not batch.rows:
        return None
    try:
        whole = _evaluate(trial, start, batch)
    except Exception:
        return None  # the run on one GPU reports it
    for chunk in (batch.split(2, 0)[0], batch.split(trial.gpus, 0)[-1]):
        with contextlib.suppress(Exception):  # a module may want more rows than a chunk has
            if fault := _compare_shapes(trial, whole, _evaluate(trial, start, chunk)):
                return fault
    return None


def _compare_shapes(trial: Trial, whole: Evaluation, chunk: Evaluation) -> Fault | None:
    rows, returned = (whole.rows, chunk.rows), return_line(trial.module)
    for name, value in whole.outputs.items():
        other = chunk.outputs.get(name)
        if isinstance(value, list) and isinstance(other, list) and (len(value), len(other)) == rows:
            message = f"`{name}` is a list by sample, but DataParallel joins lists item by item."
            return Fault(returned, message, "Stack it, with padding if need be.")
        if not (isinstance(value, Tensor) and isinstance(other, Tensor) and other.dim()):
            continue
        if value.dim() > other.dim() and trial.tracer.squeezed_batch:
            return squeezed(trial.tracer.squeezed_batch)
        sizes = list(zip(value.shape, other.shape, strict=True))
        if len(value) == len(other) and rows in sizes:
            message = (
                f"`{name}` has the batch in dimension {sizes.index(rows)}, "
                "but DataParallel joins the replicas' outputs along dimension 0."
            )
            return Fault(returned, message, "Return it with the batch first.")
        # With one row, heads or frames that are folded into the batch could look the same.
        if len(value) == len(other) == whole.rows and chunk.rows > 1:
            for view, twin in zip(whole.views, chunk.views, strict=False):
                if view == (twin.place, whole.rows, whole.rows) and twin[1:] == rows[::-1]:
                    message = f"This makes {whole.rows} rows of a replica's {chunk.rows} samples."
                    return Fault(view.place, message, "Take the batch size from the input.")
    return None


def squeezed(place: Place) -> Fault:
    message = "With one row on a replica, this squeezes the batch dimension away."
    return Fault(place, message, "Name the dimension to squeeze.")


def _is_per_sample(value: Any, rows: int) -> bool:
    plain = isinstance(value, list) and not tensors_of(value)
    return (plain or isinstance(value, Tensor)) and len(value) == rows


def _halves(batch: Batch, rows: int, second_dimension: bool) -> list[Batch]:
    """Other tensors stay whole, or are cut as an RNN's state is, along their second dimension."""

    def take(part: slice, value: Any) -> Any:
        if _is_per_sample(value, rows):
            return value[part]
        is_state = second_dimension and isinstance(value, Tensor) and value.shape[1:2] == (rows,)
        return value[:, part] if is_state else value

    is_leaf = partial(_is_per_sample, rows=rows)
    parts = slice(rows // 2), slice(rows // 2, None)
    return [Batch(*tree_map(partial(take, part), tuple(batch), is_leaf=is_leaf)) for part in parts]


def _evaluate(trial: Trial, start: Snapshot, batch: Batch) -> Evaluation:
    start.restore()
    trial.module.eval()
    trial.tracer.views = []
    seed(0)
    with torch.no_grad():
        found = contents(trial.forward(batch.to("cuda:0")), "output")
        outputs = {name: frozen(value) for name, value in found}
    return Evaluation(batch.rows, outputs, trial.tracer.views)


def _reproduces(trial: Trial, start: Snapshot, chunks: list[Batch], whole: dict) -> bool:
    """Whether the chunks' outputs join to the whole batch's. A scalar is a mean or a sum."""
    with contextlib.suppress(Exception):
        outputs = [_evaluate(trial, start, chunk).outputs for chunk in chunks]
        with unsimulated():
            for name, tensor in whole.items():
                if not isinstance(tensor, Tensor):
                    continue
                parts = [torch.atleast_1d(output[name]) for output in outputs]
                short = (dim for dim, size in enumerate(tensor.shape) if parts[0].size(dim) < size)
                joined = torch.cat(parts, next(short, 0))
                ways = [joined] if tensor.dim() else [joined.sum(), joined.sum() / len(joined)]
                if not any(all_same([tensor], [way]) for way in ways):
                    return False
        return True
    return False
