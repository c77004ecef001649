"""What a validation needs if it is abandoned, or is repeated on the weights of best.ckpt."""

import contextlib
import copy
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, WeightAveraging
from torch.distributed.tensor import DTensor, distribute_tensor


def abandon_validation(trainer: Trainer, callbacks: Iterable[Callback]) -> None:
    """Lets callbacks undo what they did for the validation, such as swapping averaged weights."""
    states = {callback: copy.deepcopy(callback.state_dict()) for callback in callbacks}
    trainer.sanity_checking = True
    for hook in ("on_validation_epoch_end", "on_validation_end"):
        for callback in states:
            with contextlib.suppress(Exception):  # it may look for scores, and there are none
                getattr(callback, hook)(trainer, trainer.lightning_module)
    for callback, state in states.items():
        if state:
            callback.load_state_dict(state)
    trainer.lightning_module.on_validation_model_train()


def load_weights_in_place(trainer: Trainer, path: Path, to_train: bool) -> None:
    """Loads a checkpoint's weights into a network that is wrapped or sharded already."""
    module = trainer.lightning_module
    checkpoint = trainer.strategy.load_checkpoint(path, weights_only=True)
    weights = checkpoint["state_dict"]  # the average, if the run keeps one
    weights = checkpoint.get("current_model_state", weights) if to_train else weights
    own = module.state_dict()
    frozen = {key: own[key] for key in checkpoint.get("frozen", ())}
    weights = {key: _placed_like(own.get(key), weights[key]) for key in weights}
    module.load_state_dict(frozen | weights)
    for kind in ("state_dict", "current_model_state"):
        checkpoint.get(kind, {}).update(frozen)
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, WeightAveraging):
            callback.on_load_checkpoint(trainer, module, checkpoint)


def rebase_early_stopping(trainer: Trainer) -> None:
    """Makes the latest scores those to beat."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, EarlyStopping) and callback.monitor in trainer.callback_metrics:
            callback.best_score = trainer.callback_metrics[callback.monitor].clone()


def _placed_like(own: Any, value: Any) -> Any:
    if not isinstance(own, DTensor):
        return value
    return distribute_tensor(value, own.device_mesh, own.placements, src_data_rank=None)
