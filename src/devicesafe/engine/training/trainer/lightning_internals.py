"""Every use of the Trainer's private parts. Look here first when a new release breaks a test.

Assigning to a name that Lightning has renamed would pass silently, so each one is checked.
"""

import math
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import lightning
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from lightning.pytorch.strategies import DDPStrategy, Strategy
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ....failures import Failure

LOOP = "fit_loop.epoch_loop"
MANUAL_STEPS = f"{LOOP}.manual_optimization.optim_step_progress.total.completed"
AUTOMATIC_STEPS = f"{LOOP}.automatic_optimization.optim_progress.optimizer.step.total.completed"

# Lightning sets this attribute of the module before and after each hook, some 30 times a step.
CURRENT_HOOK = "_current_fx_name"
STEP_HOOKS = (
    "on_train_batch_start",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
)


def disable_replaced_features(trainer: Trainer, module: LightningModule) -> None:
    """Turns off the parts of Lightning that the engine replaces, which have no public switch."""
    # The ranks are running already.
    _replace(trainer, "strategy._launcher", None)
    # stopping.py handles signals. Lightning's handler can hang the ranks, and its poll waits for
    # the GPU at every step.
    _replace(trainer, "_signal_connector.register_signal_handlers", lambda: None)
    _replace(trainer, f"{LOOP}._broadcast_sigterm_tensor", lambda: None)
    # Lightning would run a whole step inside autocast and inside one forward pass of DDP.
    # The runner enters both for each micro-batch, as plain PyTorch does.
    _replace(trainer, f"{LOOP}.manual_optimization.run", lambda step: module.training_step(*step))
    _replace(trainer, "strategy.validation_step", module.validation_step)
    # Lightning would inspect the signature of `training_step` again at every step.
    _replace(trainer, f"{LOOP}._build_kwargs", lambda _, batch, index: (batch, index))
    # Lightning's tip about TF32 reads a flag that raises once any code has set `fp32_precision`.
    if type(trainer.accelerator) is CUDAAccelerator:
        _replace(trainer, "accelerator.setup_device", torch.cuda.set_device)
    # Lightning builds DDP on a side stream, for CUDA graphs. Every backward pass would then
    # synchronise with that stream, and torch warns of it.
    if getattr(type(trainer.strategy), "_setup_model", None) is _get(DDPStrategy, "_setup_model"):
        _replace(trainer, "strategy._setup_model", partial(_wrap_in_ddp, trainer.strategy))


def skip_unused_hooks(callback: Callback) -> None:
    """Spares a fast step the empty hooks of one of our callbacks. Lightning skips those of None."""
    for name in STEP_HOOKS:
        if getattr(type(callback), name) is getattr(Callback, name):
            _replace(callback, name, None)


def wrap_hooks(callback: Callback, names: list[str], wrapper: Callable[..., None]) -> None:
    """Calls `wrapper(hook, *arguments)` in place of each of these hooks that the callback has."""
    for name in names:
        if name in vars(callback) or getattr(type(callback), name) is not getattr(Callback, name):
            _replace(callback, name, partial(wrapper, getattr(callback, name)))


def after_each_step(trainer: Trainer, function: Callable[[], None]) -> None:
    """Calls the function in place of Lightning's own schedule of validations."""
    loop = _get(trainer, LOOP)

    def on_advance_end(data_fetcher: Any) -> None:
        function()
        loop._batches_that_stepped += 1

    _replace(loop, "_should_check_val_fx", lambda data_fetcher: False)
    _replace(loop, "on_advance_end", on_advance_end)


def run_validation(trainer: Trainer, as_sanity_check: bool = False) -> None:
    """Validates within training. Lightning's callbacks neither save nor stop in a sanity check."""
    logging_state = _get(trainer, "_logger_connector._first_loop_iter")
    trainer.validating = True
    trainer.sanity_checking = as_sanity_check
    _replace(trainer, "num_sanity_val_steps", math.inf if as_sanity_check else 0)
    trainer.lightning_module.on_validation_model_zero_grad()  # which frees their memory
    trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training = True
    _replace(trainer, "_logger_connector._first_loop_iter", logging_state)


def count_step(trainer: Trainer) -> None:
    """Adds one to `global_step`. Lightning would add one for each optimizer."""
    _set_global_step(trainer, trainer.global_step + 1)


def restart_loop_at(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Rebuilds Lightning's progress counters from the checkpoint's `global_step`.

    Its saved counters depend on the hook that saved them, and on the release that wrote them.
    """
    del checkpoint["loops"]
    step = checkpoint["global_step"]
    _set_global_step(trainer, step)
    _replace(trainer, f"{LOOP}._batches_that_stepped", step)
    _get(trainer, f"{LOOP}.batch_progress.increment_by")(step)


def run_as_under_automatic_optimization(callback: ModelCheckpoint) -> None:
    """Makes `train_time_interval` work, which ModelCheckpoint ignores under manual optimization."""
    original = callback.on_train_batch_end

    def on_train_batch_end(trainer: Trainer, module: LightningModule, *args: Any) -> None:
        module.automatic_optimization = True
        try:
            original(trainer, module, *args)
        finally:
            module.automatic_optimization = False

    _replace(callback, "on_train_batch_end", on_train_batch_end)


def take_over_swapping(callback: WeightAveraging) -> None:
    """Keeps the callback from swapping its average in, which it does too late for some hooks."""
    _replace(callback, "_swap_models", lambda module: None)


def swap_with_average(callback: WeightAveraging, module: LightningModule) -> None:
    if _get(callback, "_average_model") is not None:
        _get(type(callback), "_swap_models")(callback, module)


def copy_unaveraged_buffers(callback: WeightAveraging) -> None:
    """Makes the callback copy integer buffers, constants and frozen weights.

    Averaging would turn 7 into 6, and let a frozen weight drift by rounding.
    """
    original = callback.on_train_batch_end

    def on_train_batch_end(trainer: Trainer, module: LightningModule, *args: Any) -> None:
        original(trainer, module, *args)
        average = _get(callback, "_average_model.module")
        for layer, twin in zip(module.modules(), average.modules(), strict=True):
            for name, averaged in twin.named_buffers(recurse=False):
                if not averaged.is_floating_point() or name in layer._non_persistent_buffers_set:
                    averaged.copy_(getattr(layer, name))
        for weight, averaged in zip(module.parameters(), average.parameters(), strict=True):
            if not weight.requires_grad:
                averaged.detach().copy_(weight)

    _replace(callback, "on_train_batch_end", on_train_batch_end)


def _wrap_in_ddp(strategy: Strategy, module: nn.Module) -> DistributedDataParallel:
    device_ids = _get(strategy, "determine_ddp_device_ids")()
    return DistributedDataParallel(module, device_ids, **_get(strategy, "_ddp_kwargs"))


def _set_global_step(trainer: Trainer, step: int) -> None:
    _replace(trainer, MANUAL_STEPS, step)
    _replace(trainer, AUTOMATIC_STEPS, step)


def _get(root: object, path: str) -> Any:
    try:
        return attrgetter(path)(root)
    except AttributeError:
        raise _missing(path) from None


def _replace(root: object, path: str, value: object) -> None:
    """Sets the attribute at a dotted path, after checking that it exists."""
    owner_path, _, name = path.rpartition(".")
    owner = _get(root, owner_path) if owner_path else root
    if not hasattr(owner, name):
        raise _missing(path)
    setattr(owner, name, value)


def _missing(path: str) -> Failure:
    return Failure(
        f"Lightning {lightning.__version__} has no {path}, which the engine needs. "
        "Install the newest lightning 2.6, or update the library."
    )
