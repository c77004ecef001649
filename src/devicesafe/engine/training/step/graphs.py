"""Keeps a loss with weight zero from adding NaN to the gradients."""

from collections.abc import Iterator

from torch import Tensor
from torch.autograd.graph import Node


def discard_nan_gradients(loss: Tensor) -> None:
    """Replaces NaN and infinity by zero in the backward pass of a loss with weight zero.

    That pass must still run, for its collectives. But a mean over no tokens divides by zero, and
    zero times its gradient would be NaN.
    """

    def replace_nan(gradients: tuple, _: tuple) -> tuple:
        return tuple(None if g is None else g.nan_to_num(0.0, 0.0, 0.0) for g in gradients)

    for node in _nodes(loss):
        # Other micro-batches share the parameters' nodes, and DataParallel's broadcast.
        if node.next_functions and node.name() != "BroadcastBackward":
            node.register_hook(replace_nan)


def _nodes(loss: Tensor) -> Iterator[Node]:
    """Each node of the loss's autograd graph, once."""
    pending, seen = [loss.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [earlier for earlier, _ in node.next_functions]
