"""The `check` command: looks for multi-GPU bugs in the objective, on virtual GPUs."""

import contextlib
import copy
import inspect
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import devicesafe

from ...checker.report import SETTINGS
from ...failures import InputError, suggest
from ...places import owner
from ..building.datasets import build_optional_samples, build_samples
from ..building.lightning_parts import trains_itself
from ..building.loaders import Loaders
from ..building.parts import build_metrics
from ..building.trainable import build_trainable
from ..building.weightless import build_weightless
from ..config import Config
from ..config.defaults import with_defaults
from ..preflight import Caution, preflight
from ..training.loading.samples import Samples
from ..training.loading.schedule import Schedule
from ..training.loading.streams import Stream
from ..training.randomness.global_state import restoring_global_state
from ..training.step.optimizers import build_phases, with_run_length
from .checked_phase import CheckedPhase, sample_numbers
from .outcome import Outcome

REFUSED_RUNS = {
    "split": " `train` refuses several devices, and accumulation.",
    "devices": " `train` refuses several devices.",
}


@restoring_global_state()
def check(config: Config, as_json: bool = False) -> Outcome:
    """Runs each phase of the objective on virtual GPUs, under the strategy and the precision."""
    config, skipped = with_defaults(config), _settings_to_skip(config)
    # Bad input must surface here: inside the checker it would look like a fault of the model.
    loaders = None if config.data.train else Loaders(config, "fit")
    config = loaders.settings() if loaders else config
    train_set = build_samples(config, "train", loaders)
    val_set = build_optional_samples(config, "val", loaders)
    if val_set is not None:
        val_set.load([0], (config.seed, "val", 0))
    build_metrics(config)
    samples = _first_samples(config, train_set)
    train = val = train_set.collate, samples
    if val_set is not None and trains_itself(config):  # whose steps may take other batches
        val = val_set.collate, _first_samples(config, val_set)
    train_set.collate(copy.deepcopy(samples[: config.micro_batch_size or config.batch_size]))
    phases, needs_gpus = _try_to_build(
        with_run_length(config, Schedule(config, len(train_set)).last_step)
    )

    report = devicesafe.Report([], skipped)
    for phase in phases if len(skipped) < len(SETTINGS) else []:
        make_module = partial(CheckedPhase, config, phase, train, val)
        try:
            found = devicesafe.check(
                make_module,
                sample_numbers,
                skip=list(skipped),
                timeout=config.check.timeout,
                find_unused_parameters=True,  # the engine copes with them
                precision=config.trainer.precision,
                deterministic=config.trainer.deterministic is True,  # "warn" raises nothing
            )
        except (devicesafe.CannotSimulate, devicesafe.BadInput) as error:
            raise InputError(str(error)) from None
        places = {(finding.file, finding.line) for finding in report.findings}
        report.findings += [_adapt(f) for f in found.findings if (f.file, f.line) not in places]
        report.skipped = found.skipped | report.skipped
        report.shapes_only |= found.shapes_only
    # The preflight needs values, and runs in this process, where a hang has no time limit.
    if not (report.errors or report.shapes_only):
        with devicesafe.virtual_gpus(1) if needs_gpus else contextlib.nullcontext(), _one_thread():
            cautions = preflight(config, train_set, torch.device("cpu")).cautions
        report.findings += [_as_finding(caution, config) for caution in cautions]
    report.findings.sort(key=lambda finding: finding.severity)
    return Outcome(report.to_json() if as_json else str(report), report.exit_status)


def _first_samples(config: Config, samples: Samples) -> list[Any]:
    count = len(samples) if isinstance(samples, Stream) else min(len(samples), len(samples.dataset))
    return samples.read([int(number) % count for number in sample_numbers()], (config.seed, 0))


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """Limits torch to one thread, since on a busy machine more would mostly wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _try_to_build(config: Config) -> tuple[list[str], bool]:
    """Builds the objective and its optimizers, so that a bad setting is reported as one.

    Returns the names of the phases, and whether building takes a GPU.
    """
    try:
        with devicesafe.virtual_gpus(1):
            objective = build_weightless(partial(build_trainable, config))
            phases = build_phases(config, objective, "min")
            return [phase.name for phase in phases], torch.cuda.is_initialized()
    except InputError:
        raise
    except Exception:
        return ["main"], True  # the checker meets the error again, and names the line


def _settings_to_skip(config: Config) -> dict[str, str]:
    """Maps each of the checker's settings that this config does not need to the reason."""
    for name in config.check.skip:
        if name not in (names := [*SETTINGS, "split"]):
            raise InputError(f"check.skip cannot hold {name}. {suggest(name, names)}")
    if not 0 < config.check.timeout < math.inf:
        raise InputError(f"check.timeout must be above 0 seconds, not {config.check.timeout}.")
    skipped = {name: "as check.skip asks" for name in config.check.skip if name in SETTINGS}
    strategy, precision = config.trainer.strategy, config.trainer.precision
    if strategy != "dp" and (strategy != "auto" or trains_itself(config)):
        skipped["data_parallel"] = "trainer.strategy does not use it"
    if strategy in ("single", "dp"):
        skipped["ddp"] = "trainer.strategy does not use it"
    if not precision.startswith("32"):
        skipped["dtype"] = f"the other settings ran in {precision}"
    return skipped


def _adapt(finding: devicesafe.Finding) -> devicesafe.Finding:
    """Rewrites a finding for this project: checkpoint names, and a warning for an unused dtype."""
    severity = "warning" if finding.setting == "dtype" else finding.severity
    return replace(finding, severity=severity, message=finding.message.replace("`objective.", "`"))


def _as_finding(caution: Caution, config: Config) -> devicesafe.Finding:
    """Locates a caution at the class to blame, or at the objective if that class is a library's."""
    for kind in (type(caution.culprit), config.package.objective_class):
        try:
            file, (_, line) = inspect.getfile(kind), inspect.getsourcelines(kind)
        except (OSError, TypeError):
            continue
        if owner(file) == "user":
            break
    severity: Any = "error" if caution.refused == "all" else "warning"
    message = caution.message + REFUSED_RUNS.get(caution.refused, "")
    return devicesafe.Finding(severity, "training", file, line, message, caution.fix, caution.kind)
