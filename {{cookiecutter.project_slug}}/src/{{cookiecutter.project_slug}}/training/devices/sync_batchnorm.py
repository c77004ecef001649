"""Computes BatchNorm statistics over all devices, for `trainer.sync_batchnorm`."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ...errors import InputError
from .layout import Layout


def convert_batchnorm(objective: nn.Module, layout: Layout) -> None:
    """Replaces the objective's BatchNorm layers with SyncBatchNorm, in place."""
    if layout.total_devices == 1:
        return
    if layout.strategy == "dp" or layout.accelerator == "cpu":
        raise InputError(
            "trainer.sync_batchnorm needs ddp or fsdp on GPUs, real or virtual. "
            "Set micro_batch_size in its place, which works everywhere."
        )
    for name, layer in objective.named_modules():
        converts = isinstance(layer, _BatchNorm) and not isinstance(layer, nn.SyncBatchNorm)
        if converts and type(layer).forward is not _BatchNorm.forward:
            raise InputError(
                f"trainer.sync_batchnorm would drop what {type(layer).__name__} ({name}) adds to "
                "BatchNorm. Convert the model with its library's own function."
            )
    for name, child in objective.named_children():
        if any(type(layer).forward is _BatchNorm.forward for layer in child.modules()):
            setattr(objective, name, nn.SyncBatchNorm.convert_sync_batchnorm(child))


def ignore_stand_ins(objective: nn.Module) -> Callable[[bool], None]:
    """Keeps a stand-in micro-batch out of the shared statistics, by passing the layers no rows.

    Returns a function to call before each micro-batch, with whether it is a stand-in. `MicroBatch`
    explains stand-ins.
    """
    layers = [layer for layer in objective.modules() if isinstance(layer, nn.SyncBatchNorm)]
    for layer in layers:
        layer.register_forward_pre_hook(_hold_back_rows)
        layer.register_forward_hook(_put_back_rows)

    def mark(stand_in: bool) -> None:
        for layer in layers:
            vars(layer)["runs_stand_in"] = stand_in and layer.training

    return mark


def _hold_back_rows(layer: nn.Module, args: tuple[Tensor]) -> tuple[Tensor] | None:
    if not vars(layer).get("runs_stand_in"):
        return None
    vars(layer)["held_rows"] = args[0]
    return (args[0][:0],)


def _put_back_rows(layer: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
    """Restores the held rows. Adding the empty output's sum keeps the backward all-reduce."""
    rows = vars(layer).pop("held_rows", None)
    return output if rows is None else rows + output.sum()
