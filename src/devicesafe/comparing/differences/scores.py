"""Compares the numbers that the two runs print and log.

A training loss is often one rank's own, and times always differ. What is left are the scores.
"""

import math
import re
from collections.abc import Iterator

from ...findings import Finding
from ...places import Place
from ..records import Number, Read, Step
from .wording import Runs, differ

NO_SCORE = re.compile(
    r"time|elapsed|took|\beta\b|dur|second|minute|speed|throughput|latency|flo[ps]|mfu|mem|"
    r"/s\b|s/it|\blr\b|learning.rate|local|shard|version|\bin\||epoch\||"
    r"\|(m?s|secs?|mins?|h|hours?|[kmg]i?b)$",
    re.IGNORECASE,
)
OF_TRAINING = re.compile(r"train|norm|running", re.IGNORECASE)
OF_EVALUATION = re.compile(
    r"val|test|dev|best|acc|f1|auc|iou|ppl|perplex|psnr|score|metric", re.IGNORECASE
)
REDUCE = (
    "Reduce the sums and the counts over all ranks, and compute the score from those. Under "
    "Lightning, log it with sync_dist=True, or log a torchmetrics object."
)


class Scores:
    def __init__(self, runs: Runs) -> None:
        self.runs = runs
        self.count = 0
        self.is_padded = False  # the reference has evaluated some samples twice
        self.is_enlarged = self.has_evaluated = False

    def compare(
        self, theirs: list[Step], ours: Step, relative: float, are_sure: bool
    ) -> Iterator[Finding]:
        first = theirs[0]
        self.has_evaluated |= first.has_evaluated
        shown = [number for line in first.lines.values() for number in line]
        for key, line in ours.lines.items():
            for one, other in zip(first.lines.get(key, ()), line, strict=False):
                resolution = min(one.resolution, other.resolution)
                if resolution == math.inf or NO_SCORE.search(one.label):
                    continue
                if not differ(one.value, other.value, relative, 1.01 * resolution):
                    self.count += 1
                elif not any(
                    each.label != one.label and each.value == other.value for each in shown
                ):
                    yield from self._judge(
                        one._replace(resolution=resolution), other, key[0], theirs, ours, are_sure
                    )
        if first.has_evaluated and bool(first.saved_at) != bool(ours.saved_at):
            saves = ["saved" if step.saved_at else "not saved" for step in (first, ours)]
            values = self.runs.both(saves[0], saves[1])
            message = f"After step {self.runs.step - 1}, a checkpoint is {values}."
            fix = "Save the best score too." if self.runs.resumes else REDUCE
            place = first.saved_at or ours.saved_at or first.stepped_at
            yield self.runs.finding(False, "score", place, message, fix)

    def _judge(
        self,
        one: Number,
        other: Number,
        place: Place,
        theirs: list[Step],
        ours: Step,
        are_sure: bool,
    ) -> Iterator[Finding]:
        runs, label = self.runs, one.label.partition("|")[0]
        sources = [one.read] if one.read else self._sources(one, theirs[0], label)
        evaluated = [read for read in sources if read.is_from_evaluation]
        is_named = OF_EVALUATION.search(label) and self.has_evaluated
        if one.read:
            is_training = not evaluated
        else:
            is_training = bool(OF_TRAINING.search(label)) or len(evaluated) < len(sources)
            is_training &= not (evaluated and is_named and not OF_TRAINING.search(label))
        if is_training or not (evaluated or is_named):
            reduced = None if runs.resumes else _reduced_read(one, other, sources, theirs, ours)
            if not reduced and (
                is_training or not theirs[0].has_evaluated or "loss" in label.lower()
            ):
                return
            evaluated, are_sure = [reduced] if reduced else [], False
        self.count += 1
        message = f"After step {runs.step - 1}, `{label}` is {runs.both(one.value, other.value)}."
        is_factor = other.value and runs.pattern(one.value / other.value, 1e-2)
        if self.is_padded:
            message += " It may count the samples that the sampler has repeated as padding."
        elif is_factor and self.is_enlarged:
            message += " That can be meant, if it is computed from a constant batch size."
        is_error = are_sure and not (self.is_padded or (is_factor and self.is_enlarged))
        fix = "Save all that it depends on, such as buffers, averaged weights and the best score."
        place = evaluated[0].made_at if evaluated else place
        yield runs.finding(is_error, "score", place, message, fix if runs.resumes else REDUCE)

    def _sources(self, number: Number, step: Step, label: str) -> list[Read]:
        """The reads from which Python may have computed this number."""
        factors, reads = (1, 100, self.runs.gpus, 1 / self.runs.gpus), list(step.reads.values())

        def gives(value: float) -> bool:
            return any(
                not differ(value * f, number.value, 1e-6, number.resolution) for f in factors
            )

        direct = [r for r in reads if gives(r.last) or gives(r.total) or gives(r.total / r.times)]
        if direct or not OF_EVALUATION.search(label):  # among so many ratios, one may fit by chance
            return direct
        return [
            read
            for read in reads[:64]
            if any(
                by.total and by is not read and gives(read.total / by.total) for by in reads[:64]
            )
        ]


def _reduced_read(
    one: Number, other: Number, sources: list[Read], theirs: list[Step], ours: Step
) -> Read | None:
    """A value that all ranks agree on, and that differs from one GPU's as this number does."""
    for key, read in theirs[0].reads.items():
        is_shared = all(step.reads.get(key) == read for step in theirs) and len(theirs) > 1
        if is_shared and read in sources and key in ours.reads and (own := ours.reads[key]).last:
            expected = other.value * read.last / own.last
            if not differ(expected, one.value, 1e-4, len(theirs) * one.resolution):
                return read
    return None
