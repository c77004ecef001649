"""Compares learning rates, their schedules, and an optimizer's other settings."""

import functools
import itertools
import linecache
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ...findings import Finding
from ...places import Place
from ..records import Step
from .wording import NotComparable, Runs, differ

TOLERANCE = 1e-6
REMEMBERED = 4096  # steps of a schedule
SETS_RATE = re.compile(r"""\[["']lr["']\] *[*/]?=[^=]""")
SCALED = "That can be meant. If it is not, leave the number of processes out of it."


class Point(NamedTuple):
    """One step's rates, as shares of each run's first rate."""

    theirs: float
    ours: float
    their_ticks: int
    our_ticks: int


class Rates:
    """A schedule is judged once its course is known, since the follower uses the right rate."""

    def __init__(self, runs: Runs) -> None:
        self.runs = runs
        self.points: dict[Place, list[Point]] = defaultdict(list)  # by optimizer
        self.first: dict[Place, tuple[int, Place, float, float]] = {}  # where they part
        self.remark = ""

    def compare(self, theirs: Step, ours: Step) -> Iterator[Finding]:
        runs = self.runs
        if len(theirs.settings) != len(ours.settings):
            raise NotComparable("the two runs' optimizers have different parameter groups")
        place = ours.scheduler_at or _line_that_sets_the_rate(ours.stepped_at) or ours.optimizer_at
        pairs = zip(theirs.settings, ours.settings, strict=True)
        for number, (first, second) in enumerate(pairs):
            for key in sorted(first.keys() & second.keys(), key=lambda key: key != "lr"):
                if not _differ(first[key], second[key]):
                    continue
                name = "the learning rate" if key == "lr" else f"the optimizer's {key}"
                message = f"In step {runs.step}, {name} is {runs.both(first[key], second[key])}."
                if runs.resumes:
                    fix = "Save the scheduler and the optimizer after both have stepped. Load both."
                    yield runs.finding(True, "rate", place, message, fix)
                    return
                factor = _factor(theirs, ours, number)
                if key == "lr" and differ(first[key], second[key] * factor, TOLERANCE):
                    self.first.setdefault(
                        ours.optimizer_at, (runs.step, place, first[key], second[key])
                    )
                if differ(factor, 1, TOLERANCE) if key == "lr" else not ours.scheduler_at:
                    yield runs.finding(False, "rate", ours.optimizer_at, message, SCALED)
        points = self.points[ours.optimizer_at]
        if len(points) < REMEMBERED and theirs.settings:
            shares = (s.settings[0].get("lr", 0) / (s.first_rates[0] or 1) for s in (theirs, ours))
            points.append(Point(*shares, theirs.ticks, ours.ticks))  # type: ignore[call-arg]

    def judge_schedules(self) -> Iterator[tuple[int, Finding]]:
        runs = self.runs
        for optimizer, (step, place, theirs, ours) in self.first.items():
            points, last = self.points[optimizer], self.points[optimizer][-1]
            message = f"In step {step}, the learning rate is {runs.both(theirs, ours, False)}."
            fix = "Count the schedule in optimizer steps, which all ranks take together."
            is_error = not runs.is_enlarged
            if last.their_ticks != last.our_ticks:
                ticks = (last.their_ticks - 1) / max(last.our_ticks - 1, 1)
                message += f" The scheduler is stepped {ticks:.3g} times as often."
                fix = (
                    "Step it once for each optimizer step. Accelerate steps a prepared scheduler "
                    "once for each process, so leave it out of `prepare`."
                )
                is_error = (
                    _is_one_curve(points) or max(abs(p.theirs - p.ours) for p in points) > 0.25
                )
            elif runs.is_enlarged and _fits_the_run(points):
                self.remark = (
                    f"The schedule at {place} was not compared: it ends with the run on "
                    f"{runs.gpus} GPUs, and one GPU derives its length from a smaller batch."
                )
                continue
            else:
                message += _speed([p.theirs for p in points], [p.ours for p in points], runs.gpus)
            if not is_error:
                message += " That can be meant, if the script derives it from the batch size."
            yield step - 1, runs.finding(is_error, "rate", place, message, fix)


@functools.cache
def _line_that_sets_the_rate(step: Place) -> Place | None:
    """A schedule by hand assigns to a dict, which only the source text shows."""
    lines = enumerate(linecache.getlines(step.file), 1)
    return next((Place(step.file, n) for n, line in lines if SETS_RATE.search(line)), None)


def _differ(one: float | tuple, other: float | tuple) -> bool:
    if isinstance(one, tuple) or isinstance(other, tuple):
        return one != other
    return differ(one, other, TOLERANCE)


def _factor(theirs: Step, ours: Step, group: int) -> float:
    """The ratio of the rates that the optimizers were made with."""
    first, second = (step.first_rates[group : group + 1] or [0.0] for step in (theirs, ours))
    return first[0] / second[0] if first[0] and second[0] else 1.0


def _is_one_curve(points: list[Point]) -> bool:
    """Whether the schedulers give equal rates after equally many calls."""
    ours = {point.our_ticks: point.ours for point in points}
    return not any(differ(p.theirs, ours.get(p.their_ticks, p.theirs), TOLERANCE) for p in points)


def _fits_the_run(points: list[Point]) -> bool:
    """Whether the reference's rate decays until its last step, while the follower's is cut off."""
    rates = [point.theirs for point in points]
    decay = rates[rates.index(max(rates)) :]
    is_falling = all(later <= earlier for earlier, later in itertools.pairwise(decay))
    return (
        is_falling
        and decay.index(decay[-1]) >= 0.66 * (len(decay) - 1)
        and rates[-1] < points[-1].ours
    )


def _speed(theirs: list[float], ours: list[float], n: int) -> str:
    for fast, slow, words in ((theirs, ours, "as fast"), (ours, theirs, "as slowly")):
        pairs = list(zip(fast, slow[::n], strict=False))
        if len(set(pairs)) > 1 and not any(differ(a, b, 1e-4, 1e-9) for a, b in pairs):
            return f" The schedule runs exactly {n} times {words}."
    return ""
