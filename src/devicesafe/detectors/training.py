"""Follows a process's training, and adds the events that several probes need to the stream."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ..places import Place, user_line
from ..simulator.events import BackwardStarts, CollectiveStarts, stream
from ..simulator.functions.gradients import in_backward
from ..simulator.placement import storage_of
from ..watching.hooks import around
from .fingerprints import batched, is_plain
from .hangs.collectives import group_ranks, public_name, sent_tensors


class DdpWrapped(NamedTuple):
    """A DDP wrapper has been built."""

    wrapper: DistributedDataParallel


class ParametersAdded(NamedTuple):
    """An optimizer has been given a parameter group."""

    optimizer: Optimizer
    parameters: list[Tensor]


class ModelCalled(NamedTuple):
    """The script calls a top-level module with gradients enabled."""

    module: nn.Module
    inputs: tuple
    place: Place


class BackwardPass(NamedTuple):
    """A top-level backward pass starts."""

    roots: Sequence[Any]


class OptimizerSteps(NamedTuple):
    """An optimizer has just updated its parameters."""

    optimizer: Optimizer


class ActivationsExchanged(NamedTuple):
    """A collective carries activations or their gradients, as when a model is split over ranks."""


class _Thread(threading.local):
    in_module = False


class Training:
    def __init__(self) -> None:
        self.thread = _Thread()
        self.passes = 0  # backward passes so far
        self.has_own_gradients = False
        self.rows = 0  # the batch size of the latest model input
        self.shares_data = False  # whether it trains with a DistributedSampler
        self.wrapped_on: tuple[int, ...] | None = None
        self.averaged_on: tuple[int, ...] | None = None
        self.exchanged_on: set[tuple[int, ...]] = set()
        self.by_shape: dict[torch.Size, WeakIdKeyDictionary] = defaultdict(WeakIdKeyDictionary)
        self.sizes: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()

    @property
    def peers(self) -> tuple[int, ...]:
        """The ranks that train replicas of this rank's model, and so should split the data."""
        if self.wrapped_on is not None:
            return self.wrapped_on
        return () if self.averaged_on in self.exchanged_on else self.averaged_on or ()

    @around("torch.nn.parallel:DistributedDataParallel.__init__")
    def wrap(self, original: Callable, wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
        original(wrapper, *args, **kwargs)
        self.wrapped_on = group_ranks(wrapper.process_group)
        stream.emit(DdpWrapped(wrapper))

    @around("torch.optim:Optimizer.add_param_group")
    def add_parameters(self, original: Callable, optimizer: Optimizer, param_group: dict) -> None:
        original(optimizer, param_group)
        parameters = list(filter(is_plain, optimizer.param_groups[-1]["params"]))
        for parameter in parameters:
            self.by_shape[parameter.shape][parameter] = True
        size = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
        self.sizes[optimizer] = self.sizes.get(optimizer, 0) + size
        stream.emit(ParametersAdded(optimizer, parameters))

    @around("torch.nn:Module.__call__")
    def call(self, original: Callable, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self.thread.in_module:
            return original(module, *args, **kwargs)
        if torch.is_grad_enabled() and not in_backward():
            with torch._C.DisableTorchFunction():
                first = next(batched((args, kwargs), depth=4), None)
                if first is not None and not first.requires_grad:  # data, and not a prediction
                    self.rows = len(first)
            stream.emit(ModelCalled(module, (args, kwargs), user_line()))
        self.thread.in_module = True
        try:
            return original(module, *args, **kwargs)
        finally:
            self.thread.in_module = False

    @around("torch.optim:Optimizer._optimizer_step_code")  # torch's hook for profilers
    def note_step(self, original: Callable, optimizer: Optimizer) -> None:
        original(optimizer)
        if self.has_own_gradients:  # only now is it clear that autograd.grad was for training
            self.has_own_gradients = False
            self._count_pass(())
        with torch._C.DisableTorchFunction():
            stream.emit(OptimizerSteps(optimizer))

    def on_backward(self, event: BackwardStarts) -> None:
        if not in_backward() and not self.thread.in_module:
            self.has_own_gradients = not event.accumulates
            if event.accumulates:
                self._count_pass(event.roots)

    def on_collective(self, event: CollectiveStarts) -> None:
        tensors, name = sent_tensors(event.call), public_name(event.call)
        if not tensors or not tensors[0].is_floating_point():
            return
        tensor, ranks = tensors[0], group_ranks(event.group)
        same_shape = list(self.by_shape.get(tensor.shape, ()))
        is_gradient = any(
            is_plain(p.grad) and storage_of(p.grad) is storage_of(tensor) for p in same_shape
        )
        is_bucket = tensor.dim() == 1 and (in_backward() or len(tensor) in self.sizes.values())
        if name in ("all_reduce", "reduce_scatter") and (is_gradient or is_bucket):
            self.averaged_on = self.averaged_on or ranks
        elif tensor.dim() > 1 and not any(storage_of(p) is storage_of(tensor) for p in same_shape):
            if torch.is_grad_enabled() or in_backward() or self.thread.in_module:
                self.exchanged_on.add(ranks)
            stream.emit(ActivationsExchanged())

    def _count_pass(self, roots: Sequence[Any]) -> None:
        with torch._C.DisableTorchFunction():
            stream.emit(BackwardPass(roots))
        self.passes += 1
