"""Finds the hooks that a module defines, and refuses those that the engine cannot honour."""

import dis
import inspect
from typing import Any

from ....failures import InputError

LIGHTNINGS = ("lightning.pytorch.core", "pytorch_lightning.core")
TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
ONE_BACKWARD = "a step can have several backward passes"
SETS_MODES = "the engine sets the modes. Override train() instead"
REFUSED = {
    "backward": f"{ONE_BACKWARD}, which the engine runs",
    "on_before_backward": f"{ONE_BACKWARD}. Use on_before_optimizer_step",
    "on_before_zero_grad": "the engine zeroes the gradients. Use on_train_batch_end",
    "optimizer_zero_grad": "the engine zeroes the gradients",
    "optimizer_step": "the engine steps the optimizer. For a warm-up, use a scheduler",
    "configure_gradient_clipping": "set trainer.gradient_clip_val, or use on_before_optimizer_step",
    "configure_sharded_model": "the engine shards the network: set trainer.strategy=fsdp",
    "on_validation_model_zero_grad": "the engine zeroes the gradients",
    **dict.fromkeys(["on_validation_model_eval", "on_validation_model_train"], SETS_MODES),
    **dict.fromkeys(["on_test_model_eval", "on_test_model_train"], SETS_MODES),
    **dict.fromkeys(
        ["training_epoch_end", "validation_epoch_end", "test_epoch_end"],
        "Lightning 2 has replaced it with the on_*_epoch_end hooks",
    ),
    **dict.fromkeys(
        ["training_step_end", "validation_step_end", "test_step_end"], "Lightning 2 has removed it"
    ),
}


def overrides(owner: Any, hook: str) -> bool:
    """Whether an object or a class has the hook from anywhere but Lightning's base classes."""
    kinds = (owner if isinstance(owner, type) else type(owner)).__mro__
    defining = next((kind for kind in kinds if hook in vars(kind)), None)
    return defining is not None and not defining.__module__.startswith(LIGHTNINGS)


def is_lightning_module(kind: type) -> bool:
    """By name, so that one from the package pytorch_lightning counts too."""
    return any(base.__name__ == "LightningModule" for base in kind.__mro__)


def reads_argument(owner: Any, hook: str, position: int) -> bool:
    """Whether a hook's code may use one of its arguments, counted from 0 after `self`."""
    if not overrides(owner, hook):
        return False
    code = inspect.unwrap(getattr(type(owner), hook)).__code__
    name = code.co_varnames[min(position + 1, code.co_argcount, len(code.co_varnames) - 1)]
    used = (step.argval for step in dis.get_instructions(code) if "LOAD" in step.opname)
    return any(name == each or (isinstance(each, tuple) and name in each) for each in used)


def assigned_by(owner: Any, hook: str) -> list[str]:
    """The attributes that a hook sets, itself or through a method that it calls."""
    function = inspect.unwrap(getattr(type(owner), hook))
    called = [name for name in function.__code__.co_names if overrides(owner, name)]
    functions = [function, *filter(inspect.isfunction, (getattr(type(owner), n) for n in called))]
    steps = (step for each in functions for step in dis.get_instructions(each))
    return [step.argval for step in steps if step.opname == "STORE_ATTR"]


def give_added_keys(model: Any, checkpoint: dict[str, Any]) -> None:
    """Calls a module's `on_load_checkpoint` with what its `on_save_checkpoint` has added."""
    if "lightning_module" in checkpoint and hasattr(model, "on_load_checkpoint"):
        weights = {k.removeprefix("model."): v for k, v in checkpoint["state_dict"].items()}
        model.on_load_checkpoint(checkpoint["lightning_module"]["added"] | {"state_dict": weights})


def refuse_unsupported(model: Any) -> None:
    name = type(model).__name__
    if not model.automatic_optimization:
        raise InputError(
            f"{name} sets automatic_optimization = False, but the engine must run the backward "
            "pass to split a batch. For several optimizers, write an objective with phases."
        )
    for hook, reason in REFUSED.items():
        if overrides(model, hook):
            raise InputError(f"{name}.{hook} cannot be honoured: {reason}.")
    for step in ("training_step", "validation_step", "test_step"):
        if "dataloader_iter" in inspect.signature(getattr(model, step)).parameters:
            raise InputError(f"{name}.{step} takes dataloader_iter, but the engine loads batches.")
