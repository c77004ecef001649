"""Whether the two runs have trained on the same data in a step."""

import itertools
import math
from typing import Literal

from ...findings import Finding
from ..records import Inputs, Step, digest_of_inputs
from .wording import Runs, differ

Verdict = Literal["same", "changed", "other"]
RESTORE_POSITION = (
    "Save the epoch and the position in it. On resuming, call set_epoch with that epoch, and skip "
    "the batches that were trained on. If samples are drawn at random, save the generator too."
)


def over_all_ranks(theirs: list[Step], ours: Step, is_served: bool) -> Verdict:
    """The verdict "changed" means as many values, but other ones."""
    layers = [_by_layer([p for step in steps for p in step.inputs]) for steps in (theirs, [ours])]
    if not all(layers):
        return "same" if is_served else "other"
    verdict: Verdict = "other"
    for first, second in zip(*layers, strict=False):
        sizes = [sum(math.prod(each.shape) for each in run) for run in (first, second)]
        if sizes[0] == sizes[1]:
            scale = sum(each.magnitude for each in first)
            for field in ("total", "magnitude"):
                one, other = (sum(getattr(each, field) for each in run) for run in (first, second))
                if differ(one, other, 0, 1e-6 * scale):
                    return "changed"
            verdict = "same"
        elif is_served and any(_rows(first, dim) == _rows(second, dim) > 0 for dim in (0, 1)):
            is_padded = len({each.shape for each in first}) > 1 and sizes[0] < sizes[1]
            verdict = "same" if is_padded else verdict
    return verdict


def after_resuming(runs: Runs, theirs: Step, ours: Step, earlier: dict[int, int]) -> Finding | None:
    """Explains other inputs. None if the indices are the same, and so the cause is augmentation."""
    data = ours.data
    place = ours.called_at
    if data:  # under a library's Trainer, the loop is no line of the user's
        place = data.loader if data.loop == ours.stepped_at else data.loop
    start = f"In step {runs.step}, the resumed run trains on"
    if replayed := earlier.get(digest_of_inputs(ours)):
        message = f"{start} the samples of step {replayed} again. Without the kill, it gets others."
        return runs.finding(True, "samples", place, message, RESTORE_POSITION)
    is_indexed = data and theirs.data and len(set(theirs.drawn + ours.drawn)) > 1
    if is_indexed and theirs.drawn[-1:] == ours.drawn[-1:]:
        return None
    message = f"{start} other samples than without the kill."
    if data and theirs.data and data.drawn != theirs.data.drawn:
        message += f" It is at batch {data.drawn} of its pass, and not at {theirs.data.drawn}."
    elif not (data and theirs.data) or data.drawn <= len(ours.losses) + 1:
        message += " That can be meant: it only shuffles the next epoch in another way."
        fix = "Seed the order with the epoch, or save and restore the generator that draws it."
        return runs.finding(False, "samples", place, message, fix)
    return runs.finding(True, "samples", place, message, RESTORE_POSITION)


def _by_layer(passes: list[list[Inputs]]) -> list[list[Inputs]]:
    return [list(filter(None, layer)) for layer in itertools.zip_longest(*passes)]


def _rows(inputs: list[Inputs], dim: int) -> int:
    return sum(each.shape[dim] for each in inputs if len(each.shape) > dim)
