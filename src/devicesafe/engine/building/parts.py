"""Builds the objective and the metrics. Each part is seeded, so every rank builds the same one."""

import inspect
from functools import partial
from typing import Any

from torch import nn

from ...failures import InputError
from ..config import Config, build
from ..config.saved import metrics_by_name
from ..training.loading.samples import Samples
from ..training.loading.schedule import Schedule
from ..training.randomness.seeding import seed_all
from ..training.step.objective import Objective
from .lightning_parts import build_data_module, build_lightning_module, trains_itself
from .weightless import weightless_if_asked


def build_module(config: Config, key: str) -> nn.Module:
    seed_all(config.seed, key)
    module = build_now(getattr(config, key), key)
    if not isinstance(module, nn.Module):
        raise InputError(f"{key} must be a torch.nn.Module, not {type(module).__name__}.")
    return module


def build_objective(
    config: Config, samples: Samples | None = None, stage: str = "fit"
) -> Objective:
    """A LightningModule is given the data module of `samples`, and the run's length."""
    if trains_itself(config):
        owner = samples and samples.owner
        if config.data.module and owner is None:
            owner = build_data_module(config, stage)
        built = build_lightning_module(config, stage, owner if config.data.module else None)
        built.view.schedule = Schedule(config, len(samples) if samples else config.batch_size)
        return built
    return _build_from_parts(config)


@weightless_if_asked
def _build_from_parts(config: Config) -> Objective:
    model = build_module(config, "model")
    loss = None if config.loss is None else build_module(config, "loss")
    seed_all(config.seed, "objective")
    own_class = config.package.objective_class
    if config.objective is None:
        return own_class(model, loss)
    objective = build(config.objective, "objective", model, loss)
    if not isinstance(objective, own_class):
        raise InputError(f"objective must be a subclass of {config.package.objective}.")
    try:
        inspect.signature(objective.forward).bind("input", "target", "phase")
    except TypeError:
        name = type(objective).__name__
        raise InputError(f'{name}.forward must take (input, target, phase="main").') from None
    return objective


def build_metrics(config: Config) -> dict[str, Any]:
    blocks = metrics_by_name(config.metrics)
    if taken := {"loss", "samples"} & blocks.keys():
        raise InputError(f"a metric cannot be called {taken.pop()}.")
    if "_target_" in (config.metrics or {}):
        return {name: build_now(block, "metrics") for name, block in blocks.items()}
    return {name: build_now(block, f"metrics.{name}") for name, block in blocks.items()}


def build_now(block: Any, key: str) -> Any:
    """A function may be `_partial_`. A class would never be instantiated."""
    built = build(block, key)
    if isinstance(built, partial) and inspect.isclass(built.func):
        raise InputError(f"remove {key}._partial_: nothing gives it further arguments.")
    return built
