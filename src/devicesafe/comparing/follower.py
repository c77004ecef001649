"""The second run's side: it reads the records, reports what differs, and takes over the rest."""

import os
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from ..detectors.audit import Audited
from ..detectors.training import BackwardPass
from ..findings import Finding
from ..places import Place, user_line
from ..watching.link import Refusal, link
from ..watching.setup import Setup
from .differences.comparison import Comparison
from .differences.wording import NotComparable
from .recorder import Recorder, Watched
from .records import Records, Step
from .tensors import Flat, assemble, flatten, is_equal, overwrite, part_of


class Verdict(NamedTuple):
    """Ends a comparison."""

    findings: list[Finding]
    summary: str | None  # None asks for a second try, with the ranks' batches in turn
    stops: bool
    loaded_at: Place | None = None  # where a resumed run has read its checkpoint


class Follower:
    def __init__(self, setup: Setup, recorder: Recorder) -> None:
        self.setup, self.recorder, self.records = setup, recorder, Records(setup)
        self.comparison = Comparison(setup.resumes)
        self.loaded: list[list[Step]] = []  # the records of this step and the next, by rank
        self.index = 0
        self.ranks = 1
        self.listeners: list[Callable[[int, Step], None]] = []
        self.own_settings: list[dict[str, Any]] = []
        self.start: Flat | None = None
        self.adopted: weakref.WeakSet = weakref.WeakSet()  # optimizers

    def load(self, ahead: int = 0) -> list[Step]:
        """Waits for the reference's records. Empty if another of this run's processes has them."""
        own = link.rank or 0
        if not self.loaded and self.records.text_of(f"reader-{own}") not in (
            None,
            str(os.getpid()),
        ):
            return []
        while len(self.loaded) <= ahead and not (self.loaded and self.loaded[-1][0].is_end):
            index = self.index + len(self.loaded)
            steps = [self.records.read(own, index)]
            if not self.setup.resumes:
                self.ranks = steps[0].ranks if index == 0 else self.ranks
                steps += [self.records.read(rank, index) for rank in range(1, self.ranks)]
            self.loaded.append(steps)
            for listener in self.listeners:
                for rank, step in enumerate(steps):
                    listener(rank, step)
        return self.loaded[0]

    def rows_trained_on(self) -> int:
        """The samples in the first forward pass of the reference's step, on all ranks."""
        shapes = [step.inputs[0][0].shape for step in self.load() if step.inputs]
        return sum(shape[0] for shape in shapes if shape) or -1

    def on_audit(self, event: Audited) -> None:
        is_read = event.name == "open" and not event.arguments[2] & (os.O_WRONLY | os.O_RDWR)
        is_saved = is_read and str(event.arguments[0]).startswith(
            f"{self.setup.folder}{os.sep}files"
        )
        if is_saved and self.setup.resumes and not self.index:
            self.comparison.loaded_at = self.comparison.loaded_at or user_line()

    def on_backward(self, event: BackwardPass) -> None:
        """A script that accumulates more on fewer GPUs makes the joint batch by itself."""
        may_try_again = self.comparison.is_served and not (self.index or self.setup.is_second_try)
        if may_try_again and len(self.recorder.step.losses) > len(self.load()[0].losses) > 0:
            self._end(Verdict([], None, True))

    def before_forward(self) -> None:
        """Takes the reference's first weights, if the same seed has not given them already."""
        optimizers = dict(self.recorder.optimizers)
        if self.setup.resumes or self.index or not (new := optimizers.keys() - set(self.adopted)):
            return
        self.adopted |= new
        theirs: list[Any] = self.load()
        same = [
            each
            for each in optimizers
            if theirs and optimizers[each].place == theirs[0].optimizer_at
        ]
        if len(same) == 1 and all(step.start for step in theirs):
            weights = [
                p for group in same[0].param_groups for p in group["params"] if p.requires_grad
            ]
            parts = list(map(part_of, weights))
            if weights and (first := assemble([step.start for step in theirs], parts)):
                self.comparison.began_alike &= is_equal(first, flatten(weights, parts))
                overwrite(weights, first)

    def before_update(self, step: Step, optimizer: Watched) -> None:
        if not self.index:
            self.records.note(f"reader-{link.rank or 0}", str(os.getpid()))
        if not (theirs := self.load()):
            return
        try:
            if not self.comparison.start_step(theirs, step):
                self._conclude(stops=True)
            self.start = flatten(optimizer.weights, optimizer.parts)
            first = (
                self._whole([each.start for each in theirs], optimizer) if theirs[0].start else None
            )
            gradients = self._whole([each.gradients for each in theirs], optimizer)
            others = [each for each in self.recorder.optimizers.values() if each is not optimizer]
            self.comparison.has_other_weights = self.recorder.has_frozen_weights or any(
                each.is_new for each in others
            )
            self.comparison.before_update(theirs, step, self.start, first, gradients)
        except NotComparable as reason:
            self.refuse(str(reason))
        if self.comparison.has_error:
            self._conclude(stops=True)
        if first:
            overwrite(optimizer.weights, first)
            self.start = first
        overwrite([weight.grad for weight in optimizer.weights], gradients)
        self.own_settings = []
        for group, settings in zip(optimizer.groups, theirs[0].settings, strict=True):
            taken = {
                key: value
                for key, value in settings.items()
                if key in group and _is_python(group[key])
            }
            self.own_settings.append({key: (group[key], taken[key]) for key in taken})
            group.update(taken)

    def after_update(self, step: Step, optimizer: Watched) -> None:
        if not (theirs := self.load()) or self.start is None:
            return
        for group, settings in zip(optimizer.groups, self.own_settings, strict=True):
            for key, (own, taken) in settings.items():  # or its scheduler would go on from ours
                group[key] = own if group[key] == taken else group[key]
        weights = self._whole([each.weights for each in theirs], optimizer)
        self.comparison.after_update(theirs, step, self.start, weights)
        if self.comparison.has_error:
            self._conclude(stops=True)
        overwrite(optimizer.weights, weights)
        for rank in [link.rank or 0] if self.setup.resumes else range(self.ranks):
            self.records.remove(rank, self.index)
        self.index += 1
        del self.loaded[0]

    def at_end(self, step: Step) -> None:
        if theirs := self.load():
            self.comparison.end(theirs, step)
            self._conclude(stops=self.comparison.has_error or not theirs[0].is_end)

    def refuse(self, reason: str) -> NoReturn:
        self._end(Refusal(reason))

    def _whole(self, flats: list[Any], optimizer: Watched) -> Flat:
        if None in flats or not (whole := assemble(flats, optimizer.parts)):
            self.refuse(
                "the two runs' optimizers have different parameters, as with tensor or pipeline "
                "parallelism"
            )
        return whole

    def _conclude(self, stops: bool) -> None:
        try:
            verdict = Verdict(*self.comparison.conclude(), stops, self.comparison.loaded_at)
        except NotComparable as reason:
            self.refuse(str(reason))
        if stops:
            self._end(verdict)
        link.send(verdict, wait=True)

    def _end(self, message: object) -> NoReturn:
        link.send(message, wait=True)  # the monitor kills this process
        os._exit(1)


def _is_python(value: object) -> bool:
    return isinstance(value, float) or (isinstance(value, tuple) and all(map(_is_python, value)))
