"""Counts the items that a loss averages over, such as tokens, to weight micro-batches by."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


def count_items(loss: Any, target: Any) -> "Tensor | float | None":
    """The divisor of the loss's mean on this target, or None for a mean over samples.

    A loss of your own can give it with a method `count(target)`.
    """
    import torch  # here, since `devicesafe.engine` exports this function

    if getattr(loss, "whole_batch", False):
        return None  # it sees every sample at once, and does its own dividing
    if callable(getattr(loss, "count", None)):
        return loss.count(target)
    takes_classes = isinstance(loss, torch.nn.CrossEntropyLoss | torch.nn.NLLLoss)
    if not takes_classes or not isinstance(target, torch.Tensor):
        return None
    if target.is_floating_point():  # class probabilities, in dimension 1
        return target.numel() / target.shape[1] if target.dim() > 1 else None
    counted = target != loss.ignore_index
    if loss.weight is None:
        return counted.sum()
    return (loss.weight[target.long() * counted].double() * counted).sum()
