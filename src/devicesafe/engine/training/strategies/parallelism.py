"""The interface through which a step reaches its strategy."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..devices.group import Group
from ..loading.batches import MicroBatch
from ..step.calling import Output
from ..step.objective import Objective
from .lockstep import Lockstep

Call = Callable[[nn.Module, MicroBatch], Output]  # calls the objective, or a replica of it


class Parallelism:
    """What a strategy adds to a step, in the order of its methods. One device adds nothing.

    A pass runs one micro-batch on each device. The subclasses are for dp, ddp and fsdp.
    """

    def __init__(self, objective: Objective, group: Group) -> None:
        self.objective, self.group = objective, group
        self.lockstep = Lockstep()

    def gradient_sync(self, last: bool) -> contextlib.AbstractContextManager:
        """Wraps the forward and the backward pass. `last` marks the last pass of a phase."""
        return contextlib.nullcontext()

    def through_wrapper(self, forward: Callable[[], Any]) -> Any:
        """Calls `forward`, which returns the loss in training, inside the strategy's wrapper."""
        return forward()

    def run(self, call: Call, micro_batches: list[MicroBatch], training: bool) -> list[Output]:
        """Calls the objective on this process's micro-batches of one pass."""
        return [call(self.objective, micro_batches[0])]

    def before_backward(self, loss: Tensor, counts: bool) -> Tensor:
        """Returns what to backpropagate. `counts` is false if the pass has weight zero."""
        return loss

    def finish_gradients(self) -> None:
        """Leaves the gradients and the buffers as one device would have them."""
