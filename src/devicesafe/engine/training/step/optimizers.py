"""Builds an optimizer, with its parameter groups and its scheduler, for each phase."""

import copy
import inspect
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR, ReduceLROnPlateau, SequentialLR

from ....failures import InputError, suggest
from ...config import Config, build, locate
from .objective import Objective


@dataclass
class Phase:
    """One entry of `Objective.phases`, with its optimizer."""

    name: str
    optimizer: Optimizer
    scheduler: LRScheduler | None
    other_parameters: list[Tensor]  # which this phase does not train


def build_phases(config: Config, objective: Objective, plateau_mode: str) -> list[Phase]:
    if config.optimizer is None and hasattr(objective, "own_optimizer"):  # a LightningModule's
        return [Phase("main", objective.own_optimizer(), None, [])]  # type: ignore[operator]
    parameters = parameters_by_phase(objective)
    blocks = {name: block for name, block in (config.optimizers or {}).items() if block}
    for name in blocks:
        if name not in parameters:
            raise InputError(f"optimizers.{name} names no phase. {suggest(name, parameters)}")
    patterns = _matching_patterns(config, objective, parameters)
    phases = []
    for name, trained in parameters.items():
        key = f"optimizers.{name}" if name in blocks else "optimizer"
        groups = _parameter_groups(config, trained, patterns) if patterns else iter(trained)
        optimizer = build(blocks.get(name, config.optimizer), key, groups)
        if not isinstance(optimizer, Optimizer):
            raise InputError(f"{key} must be a torch.optim.Optimizer.")
        matched = {pattern for weight in trained for pattern in patterns.get(weight, ())}
        for pattern in matched:
            _check_settings(pattern, (config.param_groups or {})[pattern], optimizer)
        scheduler = None
        if config.scheduler is not None:
            rates = {float(group["lr"]) for group in optimizer.param_groups}
            scheduler = _build_scheduler(config.scheduler, "scheduler", optimizer, plateau_mode)
            _require_kept_rates(rates, optimizer)
        own = set(trained)
        others: list[Tensor] = [weight for weight in objective.parameters() if weight not in own]
        phases.append(Phase(name, optimizer, scheduler, others))
    return phases


def parameters_by_phase(objective: Objective) -> dict[str, list[Tensor]]:
    phases, registered = objective.phases(), set(objective.parameters())
    if not isinstance(phases, dict) or not phases:
        raise InputError("phases() must give a dict from each phase's name to a list of modules.")
    by_phase = {}
    for name, parts in phases.items():
        found: list[Tensor] = []
        for part in [parts] if isinstance(parts, nn.Module | Tensor) else parts:
            if isinstance(part, nn.Module):
                found += part.parameters()
            elif part is not None:
                found.append(part)
        if not found:
            raise InputError(f"the phase {name} has no parameter to train.")
        if not registered.issuperset(found):
            raise InputError(f"the phase {name} trains a module that is no part of the objective.")
        by_phase[name] = list(dict.fromkeys(found))
    return by_phase


def with_run_length(config: Config, steps: int) -> Config:
    """Gives the run's length to a scheduler that needs one and has none in the config."""
    if config.scheduler is None:
        return config
    config = copy.copy(config)
    config.scheduler = _with_length(config.scheduler, "scheduler", steps)
    return config


def _with_length(block: Any, key: str, steps: int) -> Any:
    target = locate(block, key)
    if target is SequentialLR and block.get("schedulers") and block.get("milestones"):
        *earlier, last = block["schedulers"]
        remaining = max(steps - block["milestones"][-1], 1)
        last = _with_length(last, f"{key}.schedulers.{len(earlier)}", remaining)
        return block | {"schedulers": [*earlier, last]}
    arguments = inspect.signature(target).parameters
    required = [name for name, argument in arguments.items() if argument.default is argument.empty]
    if target is OneCycleLR and not block.get("epochs"):
        required.append("total_steps")
    missing = [
        name for name in ("total_steps", "T_max") if name in required and not block.get(name)
    ]
    return block | dict.fromkeys(missing, steps)


def _matching_patterns(
    config: Config, objective: Objective, by_phase: dict[str, list[Tensor]]
) -> dict[Tensor, tuple[str, ...]]:
    """The patterns of `param_groups` that each trained parameter matches, in their order."""
    trained = {weight for weights in by_phase.values() for weight in weights}
    named = objective.named_parameters(remove_duplicate=False)  # a tied weight has several names
    weights = {name: weight for name, weight in named if weight in trained}
    matches: dict[Tensor, tuple[str, ...]] = {}
    for pattern, settings in (config.param_groups or {}).items():
        if settings is None:
            continue
        if not isinstance(settings, dict):
            raise InputError(f'param_groups: "{pattern}" needs settings, such as {{lr: 1e-4}}.')
        matched = {weights[name] for name in weights if fnmatchcase(name, pattern)}
        if not matched:
            raise InputError(
                f'param_groups: "{pattern}" matches no trained parameter. {_hint(pattern, weights)}'
            )
        for weight in matched:
            matches[weight] = (*matches.get(weight, ()), pattern)
    return matches


def _hint(pattern: str, weights: dict[str, Any]) -> str:
    """Suggests the layer or parameter whose name is nearest to the pattern."""
    names = [name.split(".") for name in weights]
    layers = {".".join(name[:depth]) + ".*" for name in names for depth in range(1, len(name))}
    return suggest(pattern, [*layers, *weights]) or f"Names look like {next(iter(weights))}."


def _parameter_groups(
    config: Config, trained: list[Tensor], patterns: dict[Tensor, tuple[str, ...]]
) -> list[dict[str, Any]]:
    """One group for each combination of patterns, with the parameters that match none first."""
    members: dict[tuple[str, ...], list[Tensor]] = {(): []}
    for weight in trained:
        members.setdefault(patterns.get(weight, ()), []).append(weight)
    groups = []
    for matched, weights in members.items():
        group: dict[str, Any] = {"name": "+".join(matched) or "default"}
        for pattern in matched:
            group |= (config.param_groups or {})[pattern]
        if weights:
            groups.append(group | {"params": weights})
    return groups


def _check_settings(pattern: str, settings: dict[str, Any], optimizer: Optimizer) -> None:
    """Validates a group's settings. torch validates only an optimizer's defaults."""
    for name, value in settings.items():
        where = f'param_groups: "{pattern}"'
        if name not in optimizer.defaults:
            hint = suggest(str(name), optimizer.defaults)
            raise InputError(f"{where}: {type(optimizer).__name__} has no setting {name}. {hint}")
        is_number = type(optimizer.defaults[name]) in (int, float)
        if is_number and not (type(value) in (int, float) and value >= 0):
            raise InputError(f"{where}: {name} must be a number of 0 or more, not {value!r}.")


def _require_kept_rates(rates: set[float], optimizer: Optimizer) -> None:
    """Refuses a scheduler that gives all groups one learning rate, as OneCycleLR can."""
    kept = {float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups}
    if len(kept) == 1 < len(rates):
        names = ", ".join(str(group.get("name")) for group in optimizer.param_groups)
        raise InputError(
            "the scheduler gives every parameter group the same rate. "
            f"Give it a list with a rate for each of: {names}."
        )


def _build_scheduler(block: Any, key: str, optimizer: Optimizer, plateau_mode: str) -> LRScheduler:
    target = locate(block, key)
    if target is ReduceLROnPlateau:
        block = {"mode": plateau_mode} | block
    if not isinstance(block.get("schedulers"), list):
        return build(block, key, optimizer)
    # The parts of a SequentialLR or a ChainedScheduler need the optimizer too.
    parts = [
        _build_scheduler(part, f"{key}.schedulers.{index}", optimizer, plateau_mode)
        for index, part in enumerate(block["schedulers"])
    ]
    return build(block | {"schedulers": parts, "optimizer": optimizer}, key)
