"""Compares a step's loss, gradient and update, and finds the line at which they part."""

import math
from typing import NamedTuple

import torch

from ...findings import Finding
from ...places import Place
from ...simulator.placement import unsimulated
from ..records import Step
from ..tensors import Flat
from .wording import Runs, differ

TOLERANCE = 2e-4  # a fifth of the gap that must not hide, and a hundred times float32's rounding
CLEAR = 0.01  # an irregular gap below this can come from a ReLU that rounding has flipped


class Gap(NamedTuple):
    size: float  # relative, in the tensor that differs most
    theirs: float  # the norms
    ours: float
    is_a_factor: bool  # that tensor differs by nothing but a factor


def tolerance(theirs: Step, ours: Step) -> float:
    return max(TOLERANCE, 8 * theirs.epsilon, 8 * ours.epsilon)


def gap_between(
    theirs: Flat, ours: Flat, relative: float, floor: float | list[float]
) -> Gap | None:
    """`floor` is the absolute gap that rounding can cause, in all tensors or in each."""
    with unsimulated():
        if torch.equal(theirs.values, ours.values):
            return None
        first, second = (
            Flat(f.values.nan_to_num(0, 0, 0).double(), f.parts) for f in (theirs, ours)
        )
        rest = Flat(first.values - second.values, first.parts)
        apart, *norms = (torch.stack(torch._foreach_norm(f.split())) for f in (rest, first, second))
        scale = torch.maximum(*norms)
        excess = apart - relative * scale - torch.tensor(floor, dtype=torch.float64, device="cpu")
        if not (excess > 0).any():
            return None
        worst = int(excess.argmax())
        one, other = first.split()[worst], second.split()[worst]
        factor = float(one @ other / (other @ other).clamp(min=1e-300))
        is_a_factor = len(one) > 1 and float((one - factor * other).norm()) < 0.05 * float(
            apart[worst]
        )
        totals = [float(each.norm()) for each in norms]
        return Gap(float(apart[worst] / scale[worst]), totals[0], totals[1], is_a_factor)


def norm(flat: Flat) -> float:
    with unsimulated():
        return float(flat.values.nan_to_num(0, 0, 0).double().norm())


def losses(theirs: list[Step], ours: Step) -> tuple[float, float]:
    """Each run's loss, summed over the step's backward passes, and averaged over the ranks."""
    return math.fsum(math.fsum(step.losses) for step in theirs) / len(theirs), math.fsum(
        ours.losses
    )


def explain_loss(runs: Runs, theirs: list[Step], ours: Step, gap: Gap) -> Finding:
    first, second = losses(theirs, ours)
    message = (
        f"In step {runs.step}, the loss is {runs.both(first, second)}. The gradients differ by "
        f"{gap.size:.2%}."
    )
    if runs.resumes:
        fix = (
            "Save all that the loss depends on, such as buffers, a teacher, or a counter of steps."
        )
        return runs.finding(True, "loss", _line_of_loss(theirs, ours), message, fix)
    fix = (
        "Make the mean of the ranks' losses equal the loss of their joint batch: all-reduce any "
        "count that it is divided by, and multiply a summed loss by the world size."
    )
    rows = {each[0].shape[0] for each in theirs[0].inputs if each[0].shape}
    by_batch_size = any(d > 1 and d % n == 0 for d in ours.divisors.values() for n in rows if n)
    is_meant = runs.is_enlarged and by_batch_size and not differ(first * runs.gpus, second, 1e-4)
    if is_meant:
        message += " That can be meant, if it is divided by a constant batch size for each GPU."
    return runs.finding(not is_meant, "loss", _line_of_loss(theirs, ours), message, fix)


def explain_gradient(
    runs: Runs, theirs: list[Step], ours: Step, gap: Gap, is_error: bool
) -> Finding:
    first = theirs[0]
    message = (
        f"In step {runs.step}, the gradients differ by {gap.size:.2%}. Their norm is "
        f"{runs.both(gap.theirs, gap.ours)}."
    )
    raw = first.raw_squares[0] + sum(step.raw_squares[1] for step in theirs)
    were_equal = not differ(raw, sum(ours.raw_squares), 4 * tolerance(first, ours))
    edited_at = first.edited_at or ours.edited_at
    if edited_at and (were_equal or first.is_reduced_by_hand):
        place, fix = edited_at, "Average each gradient over the ranks once, and before clipping it."
        if were_equal:
            message += " They were equal after the backward pass, and this line has changed them."
            fix = (
                "Change gradients only by what is known of all ranks. To clip sharded ones, use "
                "clip_grad_norm_ on the parameters under FSDP2, and the wrapper's own under FSDP1."
            )
    elif first.exchanged_at:
        place = first.exchanged_at
        fix = "Let the gradient flow back through this collective, as torch.distributed.nn's does."
    else:
        place, fix = first.backward_at, "Average every gradient over the ranks, exactly once."
    if runs.resumes:
        fix = "Save all that the gradients depend on, such as the state of a GradScaler."
    if not is_error:
        message += " That is little, and rounding near a ReLU's kink can cause it."
    return runs.finding(is_error, "gradient", place, message, fix)


def compare_updates(start: Flat, theirs: Flat, ours: Flat, relative: float) -> Gap | None:
    with unsimulated():
        rounding = [relative / TOLERANCE * 2**-23 * float(each.norm()) for each in start.split()]
        first, second = (Flat(flat.values - start.values, flat.parts) for flat in (theirs, ours))
    return gap_between(first, second, relative, rounding)


def _line_of_loss(theirs: list[Step], ours: Step) -> Place:
    """The first scalar on the way to the loss from which the ranks' mean stays wrong."""
    suspects: list[tuple[int, Place]] = []
    for key in theirs[0].scalars:
        total, value = math.fsum(step.scalars.get(key, 0) for step in theirs), ours.scalars.get(key)
        if value is None:  # it is under a test of the world size
            suspects.append((0, key[0]))
        elif differ(total / len(theirs), value, TOLERANCE):
            # A sum over the ranks may be fine. What it is divided by then matters most.
            is_scaled = ours.divisors.get(key, 1) not in (1, len(ours.losses))
            suspects.append((0 if differ(total, value, TOLERANCE) else 2 - is_scaled, key[0]))
        else:
            suspects.clear()
    own = [pair for pair in suspects if pair[1] != ours.stepped_at] or suspects
    return min(own, key=lambda pair: pair[0])[1] if own else theirs[0].backward_at
