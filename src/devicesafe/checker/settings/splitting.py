"""Arguments that DataParallel scatters wrongly, and outputs that it gathers wrongly.

One device that runs the same chunks has these faults too, so the reference here is the whole batch.
Values may depend on the split, so a fault is reported only where the scatter or the gather is
provably wrong.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from ...blame import summary
from ...simulator.placement import unsimulated
from ...simulator.shapes.hollow import lacks_values
from ..inspection.source import first_use, return_line
from ..inspection.state import Snapshot, all_same, contents, cpu_copy, tensors_of
from ..inspection.tracing import View
from ..report import Fault
from ..trial import EVALUATION_STEP, Batch, Trial, seed


class Evaluation(NamedTuple):
    rows: int
    outputs: dict[str, Any]  # by the expression that reaches each
    views: list[View]


def badly_scattered_argument(trial: Trial, start: Snapshot) -> Fault | None:
    """A fault if a split by sample gives the whole batch's output, but DataParallel's does not."""
    batch = trial.batch(0)
    rows = len(tensors_of(batch)[0])
    with contextlib.suppress(Exception):  # inconclusive, and the other runs report errors
        is_per_sample = partial(_is_per_sample, rows=rows)
        leaves = _named_leaves(trial, batch, is_per_sample)
        suspects = [(name, x) for name, x in leaves if isinstance(x, Tensor) != is_per_sample(x)]
        if rows < 2 or not suspects:
            return None
        whole = _evaluate(trial, start, batch).outputs
        cuts = (_halves(batch, rows, second_dimension) for second_dimension in (False, True))
        if not any(_reproduces(trial, start, halves, whole) for halves in cuts):
            return None
        if _reproduces(trial, start, batch.split(trial.gpus, 0), whole):
            return None
        name, leaf = suspects[0]
        if isinstance(leaf, Tensor):
            message = (
                f"DataParallel splits `{name}` along dimension 0, which is not its batch dimension."
            )
            fix = "Pass it with the batch first, make it a buffer, or build it in forward."
        else:
            message = f"The argument `{name}` is a list, so each replica gets all samples' items."
            fix = "Pass it as a tensor, which DataParallel splits with the batch."
        return Fault("scatter", first_use(trial.module, name), message, fix)
    return None


def badly_scattered_samples(trial: Trial, start: Snapshot) -> Fault | None:
    """A fault for a list with one item per sample, such as a detector's images or targets.

    A list of batches, such as a feature pyramid, looks similar but is scattered correctly.
    """
    batch = trial.batch(0)
    with contextlib.suppress(Exception):  # inconclusive, and the other runs report errors
        leaves = _named_leaves(trial, batch, lambda value: _count_samples(value) > 1)
        name, count = next((name, n) for name, leaf in leaves if (n := _count_samples(leaf)) > 1)
        for part in (slice(count // 2), slice(count // 2, None)):
            _evaluate(trial, start, _take_samples(batch, count, part))
        whole = _evaluate(trial, start, batch).outputs
        if _takes_more_rows(trial, start, batch) and (
            batch.rows or _reproduces(trial, start, batch.split(trial.gpus, 0), whole)
        ):
            return None  # dimension 0 could be the batch, or cutting it does no harm
        message = (
            f"`{name}` has an item for each sample, but DataParallel gives each replica a slice "
            f"of every item's tensors. {_under_wrapper(trial, start)}"
        )
        fix = "Use DDP, or pass padded tensors with the batch first and make the lists in forward."
        return Fault("scatter", first_use(trial.module, name), message, fix)
    return None


def badly_gathered_output(trial: Trial, start: Snapshot) -> Fault | None:
    """A fault for an output whose batch is not in dimension 0, where DataParallel concatenates."""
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
            message = (
                f"`{name}` has one item per sample, but DataParallel gathers lists item by item."
            )
            return Fault("gather", returned, message, "Stack it, with padding if necessary.")
        if not (isinstance(value, Tensor) and isinstance(other, Tensor) and other.dim()):
            continue
        if value.dim() > other.dim() and (fault := squeezed_batch(trial)):
            return fault
        sizes = list(zip(value.shape, other.shape, strict=True))
        if len(value) == len(other) and rows in sizes:
            message = (
                f"`{name}` has the batch in dimension {sizes.index(rows)}, "
                "but DataParallel concatenates the replicas' outputs along dimension 0."
            )
            return Fault("gather", returned, message, "Return it with the batch first.")
        # With one row, a reshape that folds heads or frames into the batch would look the same.
        if len(value) == len(other) == whole.rows and chunk.rows > 1:
            for view, chunk_view in zip(whole.views, chunk.views, strict=False):
                keeps_rows = view == View(chunk_view.place, whole.rows, whole.rows)
                if keeps_rows and (chunk_view.before, chunk_view.after) == (chunk.rows, whole.rows):
                    message = (
                        f"This reshapes a replica's {chunk.rows} samples into {whole.rows} rows."
                    )
                    fix = "Take the batch size from the input."
                    return Fault("batch_size", view.place, message, fix)
    return None


def squeezed_batch(trial: Trial) -> Fault | None:
    """A fault for a squeeze that removes more dimensions from the smallest chunk than usual."""
    batch = trial.batch(0)
    left = []
    for rows in (batch.split(trial.gpus, 0)[-1], batch):
        trial.tracer.squeezes = {}
        with contextlib.suppress(Exception):  # what follows the squeeze may well fail
            trial.forward(rows)
        left.append(trial.tracer.squeezes)
    for lines, count in left[0].items():
        if count < left[1].get(lines, count):
            message = "When a replica gets one sample, this squeeze removes the batch dimension."
            fix = "Name the dimension to squeeze, as in .squeeze(1), and never the batch dimension."
            return Fault("squeeze", lines[0], message, fix)
    return None


def _named_leaves(trial: Trial, batch: Batch, is_leaf: Callable) -> Iterator[tuple[str, Any]]:
    """The values nested in forward's arguments, each with its argument's name."""
    bound = inspect.signature(trial.module.forward).bind(*batch.args, **batch.kwargs)
    for name, value in bound.arguments.items():
        yield from ((name, leaf) for leaf in tree_leaves(value, is_leaf))


def _count_samples(value: Any) -> int:
    """The length of a list or tuple whose items all contain tensors, and otherwise 0."""
    is_list = type(value) in (list, tuple) and all(map(tensors_of, value))
    return len(value) if is_list else 0


def _take_samples(batch: Batch, count: int, part: slice) -> Batch:
    """Slices the samples of a batch. Raises ValueError for a tensor that is not per sample."""

    def is_by_sample(value: Any) -> bool:
        return (type(value) in (list, tuple) or isinstance(value, Tensor)) and len(value) == count

    def take(value: Any) -> Any:
        if isinstance(value, Tensor) and len(value) != count:
            raise ValueError
        return value[part] if is_by_sample(value) else value

    args = tuple(tree_map(take, value, is_leaf=is_by_sample) for value in batch.args)
    return Batch(args, tree_map(take, batch.kwargs, is_leaf=is_by_sample))


def _takes_more_rows(trial: Trial, start: Snapshot, batch: Batch) -> bool:
    with contextlib.suppress(Exception):
        _evaluate(trial, start, batch.doubled())
        return True
    return False


def _under_wrapper(trial: Trial, start: Snapshot) -> str:
    """Describes what happens under nn.DataParallel, in training and in evaluation."""
    start.restore()
    wrapper = nn.DataParallel(trial.module, list(range(trial.gpus)))
    try:
        for step in (0, EVALUATION_STEP):
            with trial.begin(step):
                trial.forward(trial.batch(step), wrapper)
    except Exception as error:
        # A replica's error arrives with its traceback as text, and the cause on the last line.
        cause = str(error).strip().rpartition("\n")[2] if "\n" in str(error) else summary(error)
        return f"It then fails: {cause}"
    return "Nothing raises, but no replica sees a whole sample."


def _is_per_sample(value: Any, rows: int) -> bool:
    plain = isinstance(value, list) and not tensors_of(value)
    return (plain or isinstance(value, Tensor)) and len(value) == rows


def _halves(batch: Batch, rows: int, second_dimension: bool) -> list[Batch]:
    """Splits the per-sample arguments in two.

    Other tensors stay whole or, like an RNN's state, are split along their second dimension.
    """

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
        outputs = {name: cpu_copy(value) for name, value in found}
    return Evaluation(batch.rows, outputs, trial.tracer.views)


def _reproduces(trial: Trial, start: Snapshot, chunks: list[Batch], whole: dict) -> bool:
    """Whether the chunks' outputs combine to the whole batch's. A scalar may be a mean or a sum."""
    with contextlib.suppress(Exception):
        outputs = [_evaluate(trial, start, chunk).outputs for chunk in chunks]
        with unsimulated():
            for name, tensor in whole.items():
                if not isinstance(tensor, Tensor):
                    continue
                parts = [torch.atleast_1d(output[name]) for output in outputs]
                short = (dim for dim, size in enumerate(tensor.shape) if parts[0].size(dim) < size)
                if any(map(lacks_values, parts)):  # only the shapes can be compared
                    dim = next(short, 0)
                    if tensor.dim() and sum(part.size(dim) for part in parts) != tensor.size(dim):
                        return False
                    continue
                joined = torch.cat(parts, next(short, 0))
                ways = [joined] if tensor.dim() else [joined.sum(), joined.sum() / len(joined)]
                if not any(all_same([tensor], [way]) for way in ways):
                    return False
        return True
    return False
