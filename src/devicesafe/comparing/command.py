"""Starts the two runs of a comparison side by side, and merges their reports."""

import contextlib
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..detectors import JUDGES
from ..places import Place
from ..watching.command import Launch, forwarding_signals
from ..watching.files.view import scratch_folder
from ..watching.monitor import Monitor
from ..watching.report import RunReport, warning
from ..watching.run import Judge, Process, Run
from ..watching.setup import Setup
from .follower import Verdict
from .records import Records

OUT = "{out}"
POLL_SECONDS = 0.01


@dataclass
class Job:
    command: list[str]
    gpus: int
    resume_args: list[str] | None = None  # None compares with one GPU
    timeout: float | None = None
    ignore: Collection[str] = ()
    simulate: Callable[[], None] | None = None
    started: float = field(default_factory=time.monotonic)


class VerdictJudge(Judge):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.verdict: Verdict | None = None

    def on_verdict(self, event: Verdict, sender: Process) -> None:
        if self.verdict is None or event.stops or sender.rank == 0:
            self.verdict = event
        for finding in event.findings:
            if all(
                finding.kind != known.kind or finding.severity == "error"
                for known in self.run.report.findings
            ):
                self.run.add(finding)
        self.run.stopped |= event.stops


def compare(job: Job) -> tuple[RunReport, int]:
    """Returns the report, and the first run's exit status."""
    for is_second_try in (False, True):
        with scratch_folder() as scratch:
            runs = _Runs(job, scratch, is_second_try)
            runs.run()
            if is_second_try or not runs.wants_second_try():
                break
    return runs.report(), runs.status


class _Runs:
    def __init__(self, job: Job, scratch: Path, is_second_try: bool) -> None:
        self.job, self.scratch, self.resumes = job, scratch, job.resume_args is not None
        setup = Setup(
            str(scratch / "first"),
            role="reference",
            resumes=self.resumes,
            is_second_try=is_second_try,
        )
        self.records = Records(setup)
        self.records.folder.mkdir()
        self.first = self._launch(setup, job.command, job.gpus)
        setup = replace(
            setup, folder=str(scratch / "second"), role="resumed" if self.resumes else "one_gpu"
        )
        self.second = self._launch(
            setup, job.command + (job.resume_args or []), job.gpus if self.resumes else 1
        )
        self.judge = next(j for j in self.second.monitor.judges if isinstance(j, VerdictJudge))
        self.status = 0
        self.notes: set[str] = set()
        self.last_words = ""

    def _launch(self, setup: Setup, command: list[str], gpus: int) -> Launch:
        # A checkpoint may hold its own path, so a resumed run gets the same one, in its own view.
        out = self.scratch / "out" if self.resumes else Path(setup.folder, "out")
        out.mkdir(parents=True, exist_ok=True)
        Path(setup.folder).mkdir(exist_ok=True)
        monitor = Monitor((*JUDGES, VerdictJudge), self.job.ignore)
        monitor.expect(gpus, None, setup)
        return Launch([word.replace(OUT, str(out)) for word in command], monitor, self.job.simulate)

    def run(self) -> None:
        first, second, log = self.first, self.second, self.scratch / "second.log"
        with contextlib.ExitStack() as stack:
            output = stack.enter_context(log.open("wb"))
            stack.enter_context(first.running())
            stack.enter_context(forwarding_signals(first))
            if self.resumes:
                self._wait(lambda: self.records.has("killed") or first.process.poll() is not None)
            if not self.resumes or self.records.has("killed"):
                with second.running(output):
                    self._wait(self._second_is_done)
            self.records.note("released")
            verdict = self.judge.verdict
            # The first run may yet show why the second has failed, or why it could not follow.
            if first.process.poll() is None and (
                verdict.stops if verdict else second.monitor.report.not_simulated
            ):
                first.monitor.end_processes()
            else:
                self._wait(lambda: first.process.poll() is not None)
                self.status = first.status
        self.notes = {
            name
            for name in ("writer-0", "weights", "checkpoint", "killed")
            if self.records.has(name)
        }
        self.last_words = (log.read_text(errors="replace").strip().splitlines() or [""])[-1]

    def _second_is_done(self) -> bool:
        if (status := self.first.process.poll()) is not None and not self.records.has("ended"):
            self.records.note("ended")
        return (
            self.second.process.poll() is not None
            or bool(status)
            or (status == 0 and not self.records.has("writer-0"))
        )

    def _wait(self, is_done: Callable[[], bool]) -> None:
        timeout = self.job.timeout
        while not is_done():
            if timeout and time.monotonic() - self.job.started > timeout:
                self.first.monitor.time_out(timeout)
                return
            time.sleep(POLL_SECONDS)

    def wants_second_try(self) -> bool:
        if self.first.monitor.report.errors or self.status:
            return False
        if self.resumes:
            return "weights" in self.notes and "killed" not in self.notes
        return bool(self.judge.verdict and self.judge.verdict.summary is None)

    def report(self) -> RunReport:
        report, second, verdict = (
            self.first.monitor.report,
            self.second.monitor.report,
            self.judge.verdict,
        )
        has_failed = report.errors or self.status or report.not_simulated
        known = {(finding.kind, finding.file, finding.line) for finding in report.findings}
        # The seeds are partly ours, so equal noise counts only if resuming has caused it.
        has_own_noise = all(finding.kind != "same_noise" for finding in report.findings)
        report.findings = [finding for finding in report.findings if finding.kind != "same_noise"]
        for finding in second.findings:
            is_new_error = self.resumes and finding.severity == "error" and not has_failed
            if finding.kind.startswith("different_"):
                report.findings.append(finding)
            elif finding.kind == "same_noise" and has_own_noise and verdict and verdict.loaded_at:
                place = Place(finding.file, finding.line)
                message = f"After resuming, all ranks draw the same noise at {place}."
                fix = "Save and restore each rank's own generators, or seed them with its rank."
                report.findings.append(warning("same_noise", verdict.loaded_at, message, fix))
            elif is_new_error and (finding.kind, finding.file, finding.line) not in known:
                report.findings.append(
                    replace(finding, message=f"After resuming: {finding.message}")
                )
        if verdict and verdict.summary:
            report.compared = verdict.summary
        elif report.errors or self.status:
            report.compared = "The comparison was not finished, since a run has failed."
        elif not report.not_simulated:
            report.not_simulated = f"cannot compare: {second.not_simulated or self._why_not()}"
        return report

    def _why_not(self) -> str:
        if "writer-0" not in self.notes:
            return "the command has taken no step with one of torch's optimizers"
        if self.resumes and "killed" not in self.notes:
            return "the command has saved no checkpoint between its first step and its last"
        errors = self.second.monitor.report.errors
        how = "the resumed run" if self.resumes else "the run on one GPU"
        if errors:
            place = Place(errors[0].file, errors[0].line)
            return f"{how} has failed at {place}: {errors[0].message.splitlines()[0]}"
        if self.second.status:
            return f"{how} has ended with status {self.second.status}: {self.last_words}"
        return f"{how} has taken no step"
