"""Runs each setting in a process of its own.

That keeps one setting's caches out of the next, and turns a hang or an abort into a finding.
"""

import contextlib
import faulthandler
import importlib
import os
import pickle
import re
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...errors import BadInput, CannotSimulate, unsupported
from ...findings import Kind
from ...forking import fork
from ...places import Place, owner
from ...simulator.accounts import Account
from ...simulator.patches import load_patches
from ...simulator.session import virtual_gpus
from ...simulator.shapes.session import shapes_only
from ...watching.files.functions import hiding_files
from ...watching.link import link
from ..diagnosis.explain import explain
from ..report import Fault
from ..trial import Skip, Trial
from .interpreters import Interpreter
from .limits import Limits, is_out_of_ram

SMALL = 2**26  # bytes
Run = Callable[[Trial], Iterable[Fault]]


@dataclass
class Outcome:
    place: Place
    finished: bool = False
    timed_out: bool = False
    faults: list[Fault] = field(default_factory=list)
    stopped: Exception | None = None  # Skip, BadInput or CannotSimulate
    agreed: set[str] = field(default_factory=set)  # buffers that the ranks keep equal
    libraries: list[str] = field(default_factory=list)
    ran_out: str | None = None  # says how, if the run needed too much RAM or time
    is_small: bool = False  # whether several such runs fit side by side


class Runner:
    def __init__(self, trial: Trial, folder: Path, timeout: float, forks: bool) -> None:
        self.trial, self.folder, self.timeout, self.forks = trial, folder, timeout, forks
        load_patches()  # once, and not in every child

    def run(self, runs: Sequence[Run], simulate: bool = True) -> list[Outcome]:
        """Executes the runs concurrently, each in a new process."""
        files = [self.folder / f"process{number}" for number in range(len(runs))]
        processes = []
        try:
            for run, file in zip(runs, files, strict=True):
                file.write_bytes(pickle.dumps(Outcome(self.trial.place)))
                for suffix in (".log", ".busy"):
                    file.with_suffix(suffix).unlink(missing_ok=True)
                child = partial(_child, self.trial, run, simulate, file, self.timeout)
                job = file.with_suffix(".job")
                processes.append(fork(child) if self.forks else Interpreter(child, job))
            for process, file in zip(processes, files, strict=True):
                # The time that a new interpreter needs to import torch does not count.
                while not self.forks and process.is_alive() and not _has_started(file):
                    process.join(0.05)
            deadline = time.monotonic() + self.timeout
            for process in processes:
                process.join(max(0.0, deadline - time.monotonic()))
            pairs = list(zip(processes, files, strict=True))
            # A rank may be waiting for one that is merely slow.
            is_busy = any(p.is_alive() and file.with_suffix(".busy").exists() for p, file in pairs)
            outcomes = [self._collect(*pair, is_busy) for pair in pairs]
        finally:
            for process in processes:
                process.kill()
                process.join()
        if self.forks:
            _preload(outcomes[0].libraries)
        return outcomes

    def _collect(self, process: Any, file: Path, is_busy: bool) -> Outcome:
        hung = process.is_alive()
        if hung:
            process.terminate()  # which makes it log its stack
            process.join(2)
        outcome = pickle.loads(file.read_bytes())
        if not (outcome.finished or hung or _has_started(file)):
            unsupported(f"on this system: a new process ended with status {process.exitcode}")
        if not outcome.finished:
            place = _last_line(file.with_suffix(".log")) or outcome.place
            if hung and is_busy:
                outcome.ran_out = f"was still computing at {place} after {self.timeout:g} s"
            elif not hung and process.exitcode == -9:
                outcome.ran_out = f"was killed at {place}, as the system does when RAM runs out"
            if hung:
                message = f"The run was still waiting at this line after {self.timeout:g} s."
                fix = "Fix what it waits for, or raise the timeout if that wait is just long."
            else:
                message = f"The process died here with status {process.exitcode}."
                fix = "Look for a call that aborts, or for collectives whose sizes differ by rank."
            outcome.timed_out = hung
            kind: Kind = "hang" if hung else "crash"
            outcome.faults = [Fault(kind, place, message, fix, exception=message)]
        return outcome


def _has_started(file: Path) -> bool:
    return file.with_suffix(".log").exists()


def _child(trial: Trial, run: Run, simulate: bool, file: Path, timeout: float) -> None:
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    warnings.simplefilter("ignore")
    link.close()  # errors here go in the checker's report, and not to a monitor
    load_patches()
    with file.with_suffix(".log").open("w", encoding="utf-8", errors="backslashreplace") as log:
        sys.stdout = sys.stderr = log
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
        faulthandler.enable(log)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if hasattr(faulthandler, "register"):
            faulthandler.register(signal.SIGTERM, log, chain=True)
        else:  # Windows kills without a signal, so log the stack shortly before the time limit
            faulthandler.dump_traceback_later(0.9 * timeout, file=log)

        def end_with(outcome: Outcome) -> None:
            file.write_bytes(pickle.dumps(outcome))
            os._exit(0)  # a broken process group could hang the usual clean-up

        def on_build() -> None:
            file.write_bytes(pickle.dumps(Outcome(trial.place)))
            limits.built(trial.module)

        too_large = Outcome(trial.place, finished=True, ran_out="is too large")
        limits = Limits(lambda: None if trial.shapes_only else end_with(too_large))
        limits.note_whether_busy(file.with_suffix(".busy"), timeout)
        trial.on_build = on_build
        with contextlib.ExitStack() as stack:
            if trial.shapes_only:
                stack.enter_context(hiding_files(str(file.with_name("hidden"))))
            stack.enter_context(limits.watching())
            end_with(examine(trial, run, simulate))


def examine(trial: Trial, run: Run, simulate: bool) -> Outcome:
    """Executes one run and collects its faults.

    Stack walks stop at this function's name, in `places.model_lines` and in `_last_line`.
    """
    outcome, loaded = Outcome(trial.place, finished=True), set(sys.modules)
    accounts: dict[int, Account] = {}
    try:
        with contextlib.ExitStack() as stack:
            if simulate or trial.shapes_only:
                accounts = stack.enter_context(virtual_gpus(trial.gpus)).accounts
            if trial.shapes_only:
                stack.enter_context(shapes_only())
            if simulate:
                stack.enter_context(trial.tracer.installed())
            try:
                for fault in run(trial):
                    outcome.faults.append(fault)
            except Exception as error:
                outcome.faults.append(explain(trial, error))
    except (Skip, BadInput, CannotSimulate) as stop:
        outcome.stopped = stop
    outcome.agreed = trial.agreed
    outcome.is_small = trial.shapes_only or sum(a.highest for a in accounts.values()) < SMALL
    for fault in outcome.faults:
        if is_out_of_ram(fault.exception or ""):
            outcome.ran_out = f"ran out of RAM at {fault.place}"
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if name not in loaded and file and owner(file) in ("library", "torch"):
            outcome.libraries.append(name)
    return outcome


def _preload(libraries: list[str]) -> None:
    """Imports the packages that a child needed, so that later forks already have them."""
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
        for name in libraries:
            with contextlib.suppress(Exception):  # the child will import it for itself
                importlib.import_module(name)


def _last_line(log: Path) -> Place | None:
    """The innermost line of the user's code in the stacks that faulthandler wrote."""
    text = log.read_text("utf-8", errors="replace") if log.exists() else ""
    for stack in text.split("(most recent call first)")[1:]:
        frames = re.findall(r'File "(.+)", line (\d+) in', stack.partition(" in examine\n")[0])
        for file, line in frames:
            if owner(file) == "user":
                return Place(file, int(line))
    return None
