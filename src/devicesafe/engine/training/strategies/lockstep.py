"""Lets the micro-batches of one pass meet at a layer, and notices when they run different layers.

A collective that only some ranks reach would hang. So before each one, the devices compare where
they are. Ranks do that on the CPU, which does not wait for a GPU.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ....failures import InputError
from ..devices.group import Group


class Lockstep:
    """What ranks and DataParallel's replicas have in common. A place is an index into `places`."""

    kind = "rank"

    def __init__(self) -> None:
        self.places = ["the end of its forward pass"]
        self.in_pass = False  # outside one, a callback may call the model on one rank alone
        self.normalises = False  # whether the pass is for training, and on several devices
        self.stand_in = False  # whether this rank's rows are left out of the statistics
        self.sums: dict[Any, Tensor] = {}  # between ranks in this pass, by their autograd node

    @contextlib.contextmanager
    def one_pass(self, normalises: bool, stand_in: bool) -> Iterator[None]:
        self.in_pass, self.normalises, self.stand_in = True, normalises, stand_in
        try:
            yield
        finally:
            self.in_pass = self.normalises = False
            self.sums.clear()

    def add_place(self, description: str) -> int:
        self.places.append(description)
        return len(self.places) - 1

    def meet(self, place: int, number: int = 0) -> list[int]:
        """Waits for the other devices, and returns each one's number."""
        raise NotImplementedError

    def sum(self, place: int, value: Tensor) -> Tensor:
        """Adds up a tensor over the devices, with gradients. Call `meet` first."""
        raise NotImplementedError

    def end_forward(self) -> None:
        """Meets any device that is still waiting at a layer."""
        if len(self.places) > 1:
            self.meet(0)

    def _require_one_place(self, places: list[int]) -> None:
        if other := next((n for n, place in enumerate(places) if place != places[0]), 0):
            raise InputError(
                f"the devices run different layers: {self.kind} 0 is at {self.places[places[0]]}, "
                f"but {self.kind} {other} is at {self.places[places[other]]}. Let all of them run "
                "such a layer, if need be on no rows. Or, for BatchNorm, set "
                "trainer.sync_batchnorm=false, and the result will depend on their number."
            )


class RankLockstep(Lockstep):
    def __init__(self, group: Group) -> None:
        super().__init__()
        self.group = group
        self.sums_group: Any = None

    def meet_before(self, layer: nn.Module, description: str) -> None:
        """Guards a layer whose own hooks run a collective, such as FSDP's all-gather."""
        place = self.add_place(description)

        def hook(*_: Any) -> None:
            if self.in_pass:
                self.meet(place)

        layer.register_forward_pre_hook(torch.compiler.disable(hook), prepend=True)

    def meet(self, place: int, number: int = 0) -> list[int]:
        table = torch.empty(self.group.size, 2, dtype=torch.long, device="cpu")
        dist.all_gather(list(table), table.new_tensor([place, number]), self.group.handle)
        places, numbers = table.T.tolist()
        self._require_one_place(places)
        return numbers

    def sum(self, place: int, value: Tensor) -> Tensor:
        if self.sums_group is None:
            # Not DDP's group, in which a rank starts an all-reduce whenever its gradients are in.
            self.sums_group = dist.new_group(timeout=self.group.timeout)
        total = _AllReduce.apply(value, self, place)
        if total.grad_fn:
            self.sums[total.grad_fn] = total
        return total

    def tie_sums_to(self, loss: Tensor) -> Tensor:
        """Makes the backward pass reach every sum, since other ranks' losses may depend on it."""
        return _Tie.apply(loss, *self.sums.values()) if self.sums else loss


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, lockstep: RankLockstep, place: int) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.lockstep, ctx.place, ctx.zeros = lockstep, place, torch.zeros_like(value)
        dist.all_reduce(total := value.clone(), group=lockstep.sums_group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        ctx.lockstep.sums.pop(ctx, None)  # the objective may have run a backward pass of its own
        if not any(ctx.lockstep.meet(ctx.place, gradient is not None)):
            return None, None, None  # no loss depends on the layer, so its weights get no gradient
        own = ctx.zeros if gradient is None else gradient.contiguous()
        return _AllReduce.apply(own, ctx.lockstep, ctx.place), None, None


class _Tie(torch.autograd.Function):
    """Returns the loss. The other arguments join its graph, but get no gradient."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *others: Tensor) -> Tensor:
        ctx.count = len(others)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * ctx.count


class ReplicaLockstep(Lockstep):
    """For DataParallel's threads. They share one autograd graph, so only forward passes meet."""

    kind = "replica"

    @contextlib.contextmanager
    def forward_pass(self, replicas: int) -> Iterator[None]:
        self.barrier, self.in_forward = threading.Barrier(replicas), True
        self.posted: list[Any] = [None] * replicas
        yield
        self.in_forward, self.posted = False, []

    def meet(self, place: int, number: int = 0) -> list[int]:
        self._require_forward(self.in_forward, place)
        places, numbers = zip(*self._exchange((place, number)), strict=True)
        self._require_one_place(list(places))
        return list(numbers)

    def sum(self, place: int, value: Tensor) -> Tensor:
        if value.requires_grad:
            value.register_hook(lambda _: self._require_forward(not self.in_forward, place))
        return torch.stack([each.to(value.device) for each in self._exchange(value)]).sum(0)

    def _exchange(self, item: Any) -> list[Any]:
        self.posted[torch.cuda.current_device()] = item
        self.barrier.wait()
        items = list(self.posted)
        self.barrier.wait()  # until all have read them
        return items

    def _require_forward(self, is_in_order: bool, place: int) -> None:
        if not is_in_order:
            raise InputError(
                f"under dp, {self.places[place]} cannot normalise over all devices, because of "
                "activation checkpointing or a backward pass inside the objective. Set "
                "trainer.strategy=ddp."
            )
