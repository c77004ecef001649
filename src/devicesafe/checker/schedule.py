"""`check`: runs a module in every setting, and merges the findings into one report."""

import itertools
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..errors import BadInput, CannotSimulate
from ..findings import Finding
from ..forking import can_fork, has_fork
from ..watching.files.view import scratch_folder
from .isolation.interpreters import in_new_interpreter
from .isolation.pickling import portable
from .isolation.processes import Outcome, Run, Runner
from .modes import PRECISIONS
from .report import SETTINGS, Fault, Report
from .settings.data_parallel import under_data_parallel
from .settings.ddp import under_ddp
from .settings.dtypes import in_dtype
from .settings.single_device import after_cpu, on_cpu, on_gpu
from .trial import Skip, Trial


def check(
    make_module: Callable[[], nn.Module],
    make_inputs: Callable[[], Any],
    gpus: int = 4,
    skip: Iterable[str] = (),
    timeout: float = 60,
    find_unused_parameters: bool = False,
    precision: str = "32-true",
    deterministic: bool = False,
) -> Report:
    """Finds the device bugs in `make_module()`, called on `make_inputs()`.

    The inputs are a tuple of arguments, a dict of keyword arguments, or one tensor, with the
    batch first. `timeout` is in seconds, for each run. Raises CannotSimulate if a setting
    could not be checked and no other found an error, or if time or RAM runs out. A module that is
    too large to compute runs on shapes alone. Set `find_unused_parameters` if your DDP
    wrapper has it wherever it is needed. Every run uses `precision`, such as "16-mixed" for
    autocast, and with `deterministic` only deterministic algorithms, so their faults are errors.
    """
    skipped = dict.fromkeys([skip] if isinstance(skip, str) else skip, "as asked")
    if precision not in list(PRECISIONS):
        raise BadInput(f"the precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
    if not isinstance(deterministic, bool):
        raise BadInput(f"deterministic must be True or False, not {deterministic!r}")
    mode = replace(PRECISIONS[precision], deterministic=deterministic)
    if mode.dtype:
        skipped.setdefault("dtype", f"the other settings ran in {precision}")
    _validate(make_module, make_inputs, gpus, skipped, timeout)
    if not (forks := can_fork()):
        make_module, make_inputs = portable(make_module, make_inputs)
    trial = Trial(make_module, make_inputs, gpus, mode)
    with scratch_folder() as folder:
        run = partial(_run_settings, trial, skipped, folder, timeout, find_unused_parameters)
        if forks or not has_fork():
            return run(forks)
        return in_new_interpreter(run, folder)  # imports torch once, and forks from there


def _run_settings(
    trial: Trial,
    skipped: dict[str, str],
    folder: Path,
    timeout: float,
    find_unused: bool,
    forks: bool | None = None,
) -> Report:
    runner = Runner(trial, folder, timeout, can_fork() if forks is None else forks)
    try:
        return _run_plan(runner, dict(skipped), find_unused)
    except _RanOut:
        trial.shapes_only = True
    try:
        return _run_plan(runner, skipped, find_unused)
    except _RanOut as reason:
        raise CannotSimulate(
            f"the check could not finish, even on shapes alone: a run {reason}. Unless that line "
            "loops for ever, raise the timeout or give smaller inputs"
        ) from None


class _RanOut(Exception):
    """A run has needed too much RAM or time."""


def _run_plan(runner: Runner, skipped: dict[str, str], find_unused: bool) -> Report:
    rendezvous = runner.folder / f"rendezvous{int(runner.trial.shapes_only)}"
    stages = [
        stage
        for stage in _plan(str(rendezvous), runner.timeout, find_unused)
        if stage[0][0] not in skipped
    ]
    results: list[tuple[str, Outcome]] = []
    while stages and not any(outcome.timed_out for _, outcome in results):
        stage = stages.pop(0)
        if results and results[0][1].is_small:  # so that no core is idle
            stage, stages = list(itertools.chain(stage, *stages)), []
        settings, runs = zip(*stage, strict=True)
        outcomes = runner.run(runs)
        if isinstance(outcomes[0].stopped, BadInput):
            raise outcomes[0].stopped
        if reason := next(filter(None, (outcome.ran_out for outcome in outcomes)), None):
            raise _RanOut(reason)
        if not results and (finding := _fails_on_cpu(runner, settings[0], outcomes[0])):
            others = [other for other in SETTINGS if other != settings[0]]
            return Report([finding], dict.fromkeys(others, "it must work on the CPU first"))
        results += zip(settings, outcomes, strict=True)
    for setting in {stage[0][0] for stage in stages} - dict(results).keys():
        skipped[setting] = "an earlier run timed out"

    results.sort(key=lambda pair: list(SETTINGS).index(pair[0]))
    report = Report(_merge(results), skipped, runner.trial.shapes_only)
    for setting, outcome in results:
        if isinstance(outcome.stopped, CannotSimulate) and not report.errors:
            raise CannotSimulate(f"{outcome.stopped} (skip {setting} to check the rest)")
        if isinstance(outcome.stopped, Skip | CannotSimulate):
            skipped[setting] = str(outcome.stopped)
    return report


def assert_device_safe(
    make_module: Callable[[], nn.Module], make_inputs: Callable[[], Any], **options: Any
) -> None:
    """Fails with the report if `check`, which takes the same options, finds an error."""
    __tracebackhide__ = True
    report = check(make_module, make_inputs, **options)
    if report.errors:
        raise AssertionError(f"\n{report}")


def _validate(make_module: Any, make_inputs: Any, gpus: int, skipped: dict, timeout: float) -> None:
    if isinstance(make_module, nn.Module) or not (callable(make_module) and callable(make_inputs)):
        raise BadInput("pass functions that make the module and its inputs, such as `lambda: net`")
    if type(gpus) is not int or gpus < 2:
        raise BadInput(f"the checker needs 2 or more virtual GPUs, not {gpus!r}")
    if not 0 < timeout < math.inf:
        raise BadInput(f"the timeout must be a positive number of seconds, not {timeout!r}")
    if unknown := sorted(set(skipped) - set(SETTINGS)):
        raise BadInput(f"cannot skip {unknown[0]!r}: the settings are {', '.join(SETTINGS)}")
    if len(skipped) == len(SETTINGS):
        raise BadInput("every setting is skipped, so there is nothing to check")


def _plan(rendezvous: str, timeout: float, find_unused: bool) -> list[list[tuple[str, Run]]]:
    """The runs with their settings, in order. The runs in one list execute concurrently."""
    rank = partial(under_ddp, rendezvous=rendezvous, seconds=timeout, find_unused=find_unused)
    bfloat16 = partial(in_dtype, dtype=torch.bfloat16)
    return [
        [("gpu", on_gpu), ("gpu", after_cpu)],
        [("data_parallel", under_data_parallel)],
        [("ddp", partial(rank, rank=number)) for number in (0, 1)],
        [("dtype", partial(in_dtype, dtype=dtype)) for dtype in (torch.float64, torch.float16)],
        [("dtype", partial(bfloat16, autocast=on)) for on in (False, True)],
    ]


def _fails_on_cpu(runner: Runner, setting: str, outcome: Outcome) -> Finding | None:
    """A finding if the first run's error also occurs without virtual GPUs."""
    for fault in outcome.faults:
        if fault.exception and not outcome.timed_out:
            for plain in runner.run([on_cpu], simulate=False)[0].faults:
                if plain.place == fault.place:
                    message = f"This fails on the plain CPU too. {plain.message}"
                    fix = "Make the module run on these inputs first: this is not a device bug."
                    return Fault("cpu_failure", plain.place, message, fix).as_finding(setting)
    return None


def _merge(results: list[tuple[str, Outcome]]) -> list[Finding]:
    """Keeps one finding for each cause, from the first setting that shows it."""
    agreed = {name for _, outcome in results for name in outcome.agreed}
    kept: list[tuple[str, Fault]] = []
    for setting, outcome in results:
        broken = any(fault.severity == "error" and s == "gpu" for s, fault in kept)
        for fault in outcome.faults:
            on_replicas = (setting, fault.kind) == ("data_parallel", "unsynced_buffer")
            if on_replicas and fault.attribute in agreed:
                # The module syncs the buffer under DDP, where it is correct.
                fault.severity = "warning"
            # A module that fails on one GPU fails in many ways in the other settings. Keep only the
            # faults there that name an attribute.
            if broken and (fault.exception or (setting != "gpu" and not fault.attribute)):
                continue
            duplicates = [pair for pair in kept if _same_cause(pair[1], fault)]
            only_warnings = all(duplicate.severity == "warning" for _, duplicate in duplicates)
            if not duplicates or (only_warnings and fault.severity == "error"):
                kept = [pair for pair in kept if pair not in duplicates] + [(setting, fault)]
    kept.sort(key=lambda pair: pair[1].severity)
    return [fault.as_finding(setting) for setting, fault in kept]


def _same_cause(one: Fault, other: Fault) -> bool:
    """Whether two faults are on one line, or about one attribute or its items."""
    name, other_name = (re.sub(r"\[.*", "", fault.attribute or "") for fault in (one, other))
    return one.place == other.place or (bool(name) and name == other_name)
