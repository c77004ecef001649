"""Goes through a step in the order in which a difference would spread, and keeps the findings."""

from collections.abc import Iterable
from dataclasses import replace

from ...findings import Finding
from ...places import UNKNOWN, Place
from ..records import Step, digest_of_inputs
from ..tensors import Flat
from . import gradients, samples
from .rates import Rates
from .scores import Scores
from .wording import NotComparable, Runs, differ

NOISE = 1e-6  # of the largest gradient so far. Below it, a gradient is what is left by cancellation


class Comparison:
    """`theirs` is the reference's record on each rank, or under --resume on this rank alone."""

    def __init__(self, resumes: bool) -> None:
        self.runs = Runs(resumes)
        self.rates, self.scores = Rates(self.runs), Scores(self.runs)
        self.found: list[tuple[int, Finding]] = []
        self.remarks: list[str] = []
        self.steps = self.compared = 0
        self.first_step = 0
        self.is_served = False  # the follower trains on the reference's batches
        self.ranks_share_batches = False
        self.loaded_at: Place | None = None  # where the resumed run has read one of its files
        self.began_alike = True
        self.has_other_weights = False  # which the follower has not taken from the reference
        self.largest_norm = 0.0
        self.irregular: list[tuple[int, Finding]] = []  # gaps that rounding might have caused
        self.irregular_steps = self.clear_steps = 0
        self.earlier_inputs: dict[int, int] = {}
        self.other_buffer: Place | None = None  # where the first one that differs is updated
        self.epsilon = 0.0
        self.last_place = UNKNOWN

    @property
    def has_error(self) -> bool:
        return any(finding.severity == "error" for _, finding in self.found)

    def start_step(self, theirs: list[Step], ours: Step) -> bool:
        """Returns whether the reference has taken such a step too."""
        runs, first = self.runs, theirs[0]
        if any(step.is_end != first.is_end for step in theirs):
            raise NotComparable("the ranks take different numbers of optimizer steps")
        runs.step = first.number or runs.step + 1
        if first.is_end:
            self._other_length(f"ends after step {runs.step - 1}", "goes on", ours.stepped_at)
            return False
        if not self.steps:
            runs.gpus, self.first_step = max(first.ranks, first.gpus), first.number
            self.earlier_inputs = first.earlier_inputs
            if runs.gpus == 1 and not runs.resumes:
                raise NotComparable("the command trains on one GPU only. Start it as for several")
        if first.is_model_parallel and self.ranks_share_batches:
            raise NotComparable(
                f"the ranks share a batch and exchange activations at {first.exchanged_at}, as in "
                "tensor parallelism, which one GPU has no counterpart of"
            )
        if first.group_sizes != ours.group_sizes and sum(first.group_sizes) == sum(
            ours.group_sizes
        ):
            message = (
                f"The parameter groups' sizes are {runs.both(first.group_sizes, ours.group_sizes)}."
            )
            fix = "Choose the groups before the model is sharded, which changes shapes and names."
            self._add([runs.finding(True, "update", ours.optimizer_at, message, fix)])
            return False
        trained = [len(step.gradients.parts) for step in (first, ours) if step.gradients]
        if runs.resumes and len(set(trained)) > 1:
            counts = runs.both(trained[0], trained[1])
            message = f"In step {runs.step}, the tensors that train are {counts}."
            fix = "After loading, freeze and thaw the weights as the earlier epochs have done."
            self._add([runs.finding(True, "update", ours.optimizer_at, message, fix)])
            return False
        self.steps += 1
        self.last_place = ours.stepped_at
        return True

    def before_update(
        self, theirs: list[Step], ours: Step, start: Flat, their_start: Flat | None, gradient: Flat
    ) -> None:
        runs, first = self.runs, theirs[0]
        relative = gradients.tolerance(first, ours)
        self.epsilon = max(self.epsilon, first.epsilon)
        other_start = their_start and gradients.gap_between(their_start, start, 1e-6, 0.0)
        if other_start and runs.resumes:
            self._not_restored(other_start)
            return
        self.began_alike &= not other_start
        self._compare_scores(theirs, ours, relative)
        if self.has_error:
            return
        self.largest_norm = max(self.largest_norm, gradients.norm(gradient))
        floor = NOISE * relative / gradients.TOLERANCE * self.largest_norm
        gap = ours.gradients and gradients.gap_between(gradient, ours.gradients, relative, floor)
        # Equal gradients show that the samples were the same, whatever else the model was given.
        other_inputs = gap and runs.resumes and digest_of_inputs(first) != digest_of_inputs(ours)
        if other_inputs and (
            found := samples.after_resuming(runs, first, ours, self.earlier_inputs)
        ):
            self._add([found])
        self._add(self.rates.compare(first, ours))
        if other_start or other_inputs or self.has_error:
            return
        if gap:
            if self.has_other_weights and not self.began_alike:
                return
            if not runs.resumes and not self._had_the_same_samples(theirs, ours):
                return
            self._explain(theirs, ours, gap, relative)
        self.compared += 1
        for place in ours.buffers.keys() & first.buffers.keys():
            if differ(ours.buffers[place], first.buffers[place], relative):
                self.other_buffer = self.other_buffer or place

    def after_update(self, theirs: list[Step], ours: Step, start: Flat, weights: Flat) -> None:
        if theirs[0].is_searched or ours.weights is None:
            self._remark("Updates were not compared, since the optimizer runs a line search.")
            return
        relative = gradients.tolerance(theirs[0], ours)
        if gap := gradients.compare_updates(start, weights, ours.weights, relative):
            message = (
                f"In step {self.runs.step}, the same gradients and rate change the weights by "
                f"{self.runs.both(gap.theirs, gap.ours)}. They end {gap.size:.2%} of a step apart."
            )
            fix = (
                "Let the optimizer see whole tensors, and edit weights alike on any number of GPUs."
            )
            if self.runs.resumes:
                fix = "Save the optimizer's state_dict, and load it after the optimizer is made."
            self._add([self.runs.finding(True, "update", ours.stepped_at, message, fix)])

    def end(self, theirs: list[Step], ours: Step) -> None:
        self.runs.step += 1
        if theirs[0].is_end:
            self._compare_scores(theirs, ours, max(gradients.TOLERANCE, 8 * self.epsilon))
        else:
            self._other_length("goes on", f"ends after step {self.runs.step - 1}", self.last_place)

    def conclude(self) -> tuple[list[Finding], str]:
        """The findings, the earliest first, and a paragraph on what has been compared."""
        runs = self.runs
        self.found += self.rates.judge_schedules()
        if (
            self.clear_steps >= max(2, self.compared / 50)
            or self.irregular_steps > self.compared / 2
        ):
            self.found += self.irregular[-1:] if self.clear_steps else self.irregular[:1]
        if not (self.compared or self.has_error):
            raise NotComparable(
                "no step had the same weights and inputs in both runs. Give the script a fixed "
                "seed, also for generators of its own, such as NumPy's default_rng()"
            )
        how = f"on {runs.gpus} GPUs with one GPU"
        if runs.resumes:
            how = f"with a run that was resumed after step {self.first_step - 1}"
        summary = [f"Compared {self.steps} step(s) and {self.scores.count} logged number(s) {how}."]
        if self.compared < self.steps - self.has_error:
            summary.append(
                f"{self.steps - self.compared} had other inputs, so no gradient was compared."
            )
        if self.epsilon > 1e-4:
            summary.append(
                f"With 16-bit weights, a gap below {8 * self.epsilon:.1%} would not show."
            )
        findings = [finding for _, finding in sorted(self.found, key=lambda pair: pair[0])]
        return findings, " ".join(filter(None, [*summary, *self.remarks, self.rates.remark]))

    def _had_the_same_samples(self, theirs: list[Step], ours: Step) -> bool:
        verdict = samples.over_all_ranks(theirs, ours, self.is_served)
        if verdict == "changed" and self.is_served:
            message = (
                f"In step {self.runs.step}, the model gets other values on {self.runs.gpus} GPUs "
                "than on one, although the loaders have given the same samples."
            )
            fix = "Use no statistics of one rank's batch on the inputs. Noise here can be meant."
            self._add([self.runs.finding(False, "samples", ours.called_at, message, fix)])
        elif verdict != "same" and self.is_served:
            raise NotComparable(
                f"in step {self.runs.step}, the model at {ours.called_at} does not get the samples "
                "of all ranks on one GPU, although the loader gives them"
            )
        elif verdict != "same":
            raise NotComparable(
                f"the data that reaches {ours.called_at} bypasses a DataLoader, so one GPU cannot "
                "be given the samples of all ranks"
            )
        return verdict == "same"

    def _explain(self, theirs: list[Step], ours: Step, gap: gradients.Gap, relative: float) -> None:
        """A correct script may scale its loss in any way, so that counts only with the gradient."""
        first, second = gradients.losses(theirs, ours)
        is_by_hand = theirs[0].is_reduced_by_hand and not differ(
            first * len(theirs), second, relative
        )
        if differ(first, second, relative / 20) and not is_by_hand:
            finding = gradients.explain_loss(self.runs, theirs, ours, gap)
            if (place := self.other_buffer) and not self.runs.resumes:
                message = (
                    f"{finding.message} The buffer that this line updates has differed before."
                )
                fix = "All-reduce what it is updated with, so that it follows all ranks' samples."
                finding = self.runs.finding(True, "loss", place, message, fix)
            self._add([finding])
        elif gap.is_a_factor or gap.size > 20 * gradients.CLEAR or self.runs.resumes:
            self._add([gradients.explain_gradient(self.runs, theirs, ours, gap, True)])
        else:
            is_clear = gap.size > max(gradients.CLEAR, 2 * relative)
            if not self.irregular or (is_clear and not self.clear_steps):
                finding = gradients.explain_gradient(self.runs, theirs, ours, gap, is_clear)
                self.irregular.append((self.runs.step, finding))
            self.irregular_steps += 1
            self.clear_steps += is_clear

    def _compare_scores(self, theirs: list[Step], ours: Step, relative: float) -> None:
        # A resumed run has not printed what came before its checkpoint.
        if self.steps > 1 or ours.is_end or (self.began_alike and not self.runs.resumes):
            found = self.scores.compare(theirs, ours, relative, self.began_alike)
            self._add(found, self.runs.step - 1)

    def _not_restored(self, gap: gradients.Gap) -> None:
        if self.loaded_at is None:
            raise NotComparable(
                "the second run has read none of the files that the first had written. Give the "
                "arguments that make it resume with --resume-args"
            )
        message = (
            f"Before step {self.runs.step}, the resumed run's weights differ by {gap.size:.2%}. "
            f"Their norm is {self.runs.both(gap.theirs, gap.ours)}."
        )
        fix = "Load all weights on every rank, into the module that trains, with strict=True."
        self._add([self.runs.finding(True, "weights", self.loaded_at, message, fix)])

    def _other_length(self, first: str, second: str, place: Place) -> None:
        if self.runs.resumes:
            message = f"Without the kill the run {first}, but the resumed one {second}."
            fix = "Save the number of finished steps or epochs, and go on with the next one."
            self._add([self.runs.finding(True, "samples", self.loaded_at or place, message, fix)])
            return
        message = f"The run on {self.runs.gpus} GPUs {first}, but that on one GPU {second}."
        if self.runs.is_enlarged:
            self._remark(f"{message} It may derive its length from a smaller batch.")
        else:
            fix = "That can be meant. If it is not, leave the world size out of the run's length."
            self._add([self.runs.finding(False, "samples", place, message, fix)])

    def _add(self, findings: Iterable[Finding], step: int | None = None) -> None:
        """Keeps the first finding of each kind and severity, and none after an error."""
        for finding in findings:
            if finding.kind != "different_samples" and self.runs.resumes and self.loaded_at:
                finding = replace(finding, file=self.loaded_at.file, line=self.loaded_at.line)
            known = {(each.kind, each.severity) for _, each in self.found}
            if (finding.kind, finding.severity) not in known and not self.has_error:
                self.found.append((self.runs.step if step is None else step, finding))

    def _remark(self, text: str) -> None:
        if text not in self.remarks:
            self.remarks.append(text)
