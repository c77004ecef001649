"""What all strategies with a process for each device have in common."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch.strategies import Strategy
from torch import Tensor

from ..devices.group import Group
from ..loading.batches import MicroBatch
from ..step.buffers import broadcast_state
from ..step.calling import Output
from ..step.objective import Objective
from ..step.whole_batch import whole_batch_losses
from .lockstep import RankLockstep
from .parallelism import Call, Parallelism
from .usage import ParameterUsage


class Ranks(Parallelism):
    """By itself, it serves a Lightning strategy that is neither DDP nor our FSDP."""

    lockstep: RankLockstep

    def __init__(self, objective: Objective, group: Group, strategy: Strategy) -> None:
        super().__init__(objective, group)
        self.strategy, self.lockstep = strategy, RankLockstep(group)
        self.usage: ParameterUsage | None = None
        self.broadcasts_state = group.size > 1
        self.meet_before(set(whole_batch_losses(objective)), "whole-batch loss")

    def meet_before(self, layers: set, kind: str) -> None:
        """Guards layers that run a collective."""
        for name, layer in self.objective.named_modules():
            if layer in layers and self.group.size > 1:
                self.lockstep.meet_before(layer, f"the {kind} `{name}`")

    def through_wrapper(self, forward: Callable[[], Any]) -> Any:
        """DDP's wrapper prepares the all-reduce, and broadcasts the buffers."""
        assert self.strategy.model is not None
        return self.strategy.model(forward)

    def run(self, call: Call, micro_batches: list[MicroBatch], training: bool) -> list[Output]:
        outputs = super().run(call, micro_batches, training)
        self.lockstep.end_forward()
        return outputs

    def before_backward(self, loss: Tensor, counts: bool) -> Tensor:
        return self.lockstep.tie_sums_to(loss)

    def finish_gradients(self) -> None:
        if self.usage:
            self.usage.drop_unused_gradients(list(self.objective.parameters()), self.group)
        if self.broadcasts_state:
            broadcast_state(self.objective, self.group, self.strategy.root_device)
