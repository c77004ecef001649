"""Builds the config's callbacks and loggers, and refuses callbacks that cannot work here."""

from collections.abc import Callable
from typing import Any, TypeVar

from lightning.pytorch import Trainer
from lightning.pytorch import callbacks as builtin
from lightning.pytorch.callbacks import Callback
from lightning.pytorch.loggers import Logger

from ....failures import InputError
from ...config import Config, build
from ..devices.layout import Layout
from ..lightning_module.objective import ModuleObjective
from ..step.objective import Objective
from ..strategies.sharded import with_whole_weights
from .lightning_internals import (
    copy_unaveraged_buffers,
    run_as_under_automatic_optimization,
    take_over_swapping,
    wrap_hooks,
)

T = TypeVar("T")

VALIDATION_HOOKS = [f"on_validation_{at}" for at in ("start", "epoch_start", "epoch_end", "end")]
BY_EPOCH = "it acts between Lightning's epochs, and to Lightning a run is one epoch"
REFUSED: dict[type[Callback], str] = {
    builtin.StochasticWeightAveraging: f"{BY_EPOCH}. Use WeightAveraging or EMAWeightAveraging",
    builtin.BaseFinetuning: f"{BY_EPOCH}. Use param_groups, or a second run with init_from",
    builtin.ModelPruning: f"{BY_EPOCH}. Call torch.nn.utils.prune in a callback of your own",
    builtin.GradientAccumulationScheduler: "batch_size fixes the samples of every step",
    builtin.BatchSizeFinder: "batch_size is part of the experiment. Try micro_batch_size",
    builtin.LearningRateFinder: "it trains outside the run's steps. Compare short runs",
    builtin.OnExceptionCheckpoint: "it would save half a step. The run resumes from last.ckpt",
}


def build_callbacks(config: Config, layout: Layout, objective: Objective) -> list[Callback]:
    callbacks = _build_all(config.trainer.callbacks, "trainer.callbacks", Callback)
    if isinstance(objective, ModuleObjective):
        callbacks += _configured_by(objective.model)
    for callback in callbacks:
        if reason := _reason_to_refuse(callback, layout):
            raise InputError(f"trainer.callbacks: {type(callback).__name__} cannot work: {reason}.")
        if isinstance(callback, builtin.ModelCheckpoint):
            run_as_under_automatic_optimization(callback)
        if isinstance(callback, builtin.WeightAveraging):
            take_over_swapping(callback)
            if not config.has_first_rules:
                copy_unaveraged_buffers(callback)
        if layout.strategy == "fsdp" and may_log([callback]):
            wrap_hooks(callback, VALIDATION_HOOKS, _with_whole_weights)
    if sum(isinstance(callback, builtin.ProgressBar) for callback in callbacks) > 1:
        raise InputError("trainer.callbacks may hold only one progress bar.")
    return callbacks


def _configured_by(model: Any) -> list[Callback]:
    found = model.configure_callbacks()
    callbacks = list(found) if isinstance(found, list | tuple) else [found]
    if own := [type(callback).__name__ for callback in callbacks if may_log([callback])]:
        raise InputError(
            f"{type(model).__name__}.configure_callbacks gives {own[0]}, but only the callbacks "
            "of lightning.pytorch are taken from there: others would miss the epoch hooks."
        )
    return callbacks


def _with_whole_weights(hook: Callable[..., None], trainer: Trainer, *arguments: Any) -> None:
    with_whole_weights(trainer.strategy, lambda: hook(trainer, *arguments))


def build_loggers(config: Config) -> list[Logger]:
    return _build_all(config.trainer.loggers, "trainer.loggers", Logger)  # type: ignore[type-abstract]


def take_time_limit(callbacks: list[Callback]) -> float | None:
    """Removes each Timer that has a duration, and returns the shortest in seconds.

    A Timer would end the run as if it were finished. The supervisor interrupts it instead.
    """
    limits = []
    for callback in list(callbacks):
        if isinstance(callback, builtin.Timer) and (left := callback.time_remaining()) is not None:
            callbacks.remove(callback)
            limits.append(left)
    return min(limits, default=None)


def may_log(callbacks: list[Callback]) -> bool:
    """Whether any callback runs the user's code, and so may log under any name."""
    return any(
        isinstance(callback, builtin.LambdaCallback)
        or not type(callback).__module__.startswith("lightning.")
        for callback in callbacks
    )


def monitors(callbacks: list[Callback]) -> dict[str, str]:
    """Maps each name that a callback must be able to monitor to that callback's class name."""
    return {
        callback.monitor: type(callback).__name__
        for callback in callbacks
        if isinstance(callback, builtin.EarlyStopping | builtin.ModelCheckpoint)
        if callback.monitor and getattr(callback, "strict", True)
    }


def _reason_to_refuse(callback: Callback, layout: Layout) -> str | None:
    if isinstance(callback, builtin.WeightAveraging) and layout.strategy == "fsdp":
        return "it needs the whole network on each rank, and fsdp shards it. Use ddp"
    if isinstance(callback, builtin.EMAWeightAveraging) and callback.update_starting_at_epoch:
        return "to Lightning a run is one epoch. Set update_starting_at_step in place of the epoch"
    return next((reason for kind, reason in REFUSED.items() if isinstance(callback, kind)), None)


def _build_all(blocks: Any, key: str, kind: type[T]) -> list[T]:
    """Builds one block, a list of blocks, or blocks by name. Null blocks are skipped."""
    if isinstance(blocks, dict) and "_target_" not in blocks:
        named = blocks
    else:
        named = dict(enumerate(blocks if isinstance(blocks, list) else [blocks]))
    built = [build(block, f"{key}.{name}") for name, block in named.items() if block]
    if not all(isinstance(item, kind) for item in built):
        raise InputError(
            f"every block in {key} must be a Lightning {kind.__name__}. Import its base class "
            "from lightning.pytorch, and not from pytorch_lightning."
        )
    return built
