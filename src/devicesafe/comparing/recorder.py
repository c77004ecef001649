"""Records each optimizer step, from the event stream. Both runs of a comparison use it."""

import functools
import math
import os
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..blame import pass_on, raise_if_ours
from ..detectors.fingerprints import batch_digest, is_plain
from ..detectors.training import ActivationsExchanged, BackwardPass, ParametersAdded
from ..places import Place, owner, stack, user_line
from ..simulator.events import OpRan
from ..simulator.functions.gradients import in_backward
from ..simulator.placement import storage_notes, tensors_in, unsimulated
from ..simulator.simulation import thread
from ..watching.hooks import around
from ..watching.link import link
from ..watching.ranks import Exiting
from .records import Inputs, Step
from .tensors import Part, flatten, local, part_of

FIRST_LAYERS = 4  # whose inputs are sketched
MOST_SCALARS = 256
IS_BUFFER = "_is_buffer"
EDITED = "_changed_at"


class Partner(Protocol):
    """What a run does with its records: the reference writes them, and the follower compares."""

    def before_forward(self) -> None: ...
    def before_update(self, step: Step, optimizer: "Watched") -> None: ...
    def after_update(self, step: Step, optimizer: "Watched") -> None: ...
    def at_end(self, step: Step) -> None: ...


@dataclass
class Watched:
    """What is known of one optimizer."""

    place: Place
    first_rates: list[float] = field(default_factory=list)
    scheduler_at: Place | None = None
    ticks: int = 0
    groups: list[dict[str, Any]] = field(default_factory=list)  # while it steps
    parts: list[Part] = field(default_factory=list)
    is_new: bool = True  # its weights have not been compared yet

    @property
    def weights(self) -> list[Tensor]:
        """Those that train. A frozen backbone would be most of each record."""
        return [p for group in self.groups for p in group["params"] if p.requires_grad]


class Recorder:
    partner: Partner

    def __init__(self) -> None:
        self.step = Step(1)
        self.optimizers: weakref.WeakKeyDictionary[Optimizer, Watched] = weakref.WeakKeyDictionary()
        self.pid: int | None = None  # set by the first step, since data workers are forks of it
        self.is_stepping = self.trains = self.has_frozen_weights = False
        self.inputs: dict[int, list[Inputs]] = {}  # since the last backward pass, by GPU
        self.counts: Counter[Place] = Counter()
        self.depth = 0  # of module calls
        self.drivers: set[Place] = set()  # the user's lines that run a library's whole loop

    def on_optimizer(self, event: ParametersAdded) -> None:
        self.inputs, self.step.inputs, self.step.losses = {}, [], []  # those were trial runs
        self.step.scalars.clear()
        watched = self.optimizers.setdefault(event.optimizer, Watched(user_line()))
        watched.first_rates.append(_plain(event.optimizer.param_groups[-1].get("lr", 0.0)))

    @around("torch.optim.lr_scheduler:LRScheduler.step")
    def schedule(self, original: Callable, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        if watched := self.optimizers.get(scheduler.optimizer):
            watched.ticks += 1
            watched.scheduler_at = watched.scheduler_at or user_line()  # its __init__ steps once
        return original(scheduler, *args, **kwargs)

    @around("torch.nn:Module._call_impl")
    def call(self, original: Callable, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Sketches what enters the first layers. Unlike wrappers, both runs have those."""
        has_weights = module._parameters or getattr(module, "_former_parameters", None)
        if not self.depth:
            self.trains = module.training
        for buffer in filter(is_plain, tensors_in(module._buffers.values())):
            storage_notes(buffer)[IS_BUFFER] = True
        if has_weights and args and self.trains and torch.is_grad_enabled() and not in_backward():
            seen = self.inputs.setdefault(thread.current, [])
            if len(seen) < FIRST_LAYERS and is_plain(args[0]) and not args[0].requires_grad:
                seen.append(_sketch(args[0]))
                self.step.called_at = user_line() if len(seen) == 1 else self.step.called_at
        if has_weights and any(
            p is not None and not p.requires_grad for p in module._parameters.values()
        ):
            self.has_frozen_weights = True
        if not (self.depth or self.is_stepping):
            self.partner.before_forward()
        self.depth += 1
        try:
            return original(module, *args, **kwargs)
        finally:
            self.depth -= 1

    @around("torch.nn:Module.__setattr__")
    def assign(self, original: Callable, module: nn.Module, name: str, value: Any) -> None:
        original(module, name, value)
        if self.depth and name in vars(module).get("_buffers", ()):
            self._note_buffer(value)

    def on_exchange(self, event: ActivationsExchanged) -> None:
        if torch.is_grad_enabled() or self.inputs:
            self.step.exchanged_at = self.step.exchanged_at or user_line()
            self.step.is_model_parallel |= self.depth > 0 and not in_backward()

    def on_op(self, event: OpRan) -> None:
        step = self.step
        if self.is_stepping or in_backward():
            return
        if step.losses and (event.written or event.is_collective):
            for tensor in event.inputs if event.is_collective else event.written:
                was_reduced = storage_notes(tensor).get(EDITED, (None, False))[1]
                storage_notes(tensor)[EDITED] = user_line(), event.is_collective or was_reduced
        for tensor in event.written if self.depth or step.losses else ():
            if IS_BUFFER in storage_notes(tensor):
                self._note_buffer(tensor)
        result = event.outputs[0] if event.outputs else None
        if result is None or not result.is_floating_point() or not is_plain(result):
            return
        if any(tensor.requires_grad for tensor in event.inputs):
            step.epsilon = max(step.epsilon, torch.finfo(result.dtype).eps)
            if result.numel() == 1 and len(step.scalars) < MOST_SCALARS:
                self._note_scalar(event, result)

    def on_backward(self, event: BackwardPass) -> None:
        with unsimulated():
            losses = [float(local(t).sum()) for t in tensors_in(event.roots) if t.numel() == 1]
        if losses or self.inputs:
            self.step.losses.append(math.fsum(losses))
            self.step.inputs += filter(None, self.inputs.values())
            self.step.backward_at, self.inputs, self.counts = user_line(), {}, Counter()

    @around("torch.autograd:backward")
    def backward(self, original: Callable, /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if not in_backward():
            groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
            squares = [0.0, 0.0]
            with unsimulated():
                for weight in {id(p): p for group in groups for p in group["params"]}.values():
                    if weight.grad is not None and weight.grad.layout is torch.strided:
                        is_shard = local(weight).shape != weight.shape or part_of(weight).is_shard
                        squares[is_shard] += (
                            float(torch.linalg.vector_norm(local(weight.grad))) ** 2
                        )
                        storage_notes(weight.grad).pop(EDITED, None)
            self.step.raw_squares = squares[0], squares[1]

    @around("torch.optim:Optimizer.profile_hook_step")
    def wrap_step(self, original: Callable, optimizer: Optimizer, step: Callable) -> Callable:
        """torch calls this once for each class of optimizer, to wrap its `step`."""
        hooked = original(step)

        @functools.wraps(hooked)
        def recorded(*args: Any, **kwargs: Any) -> Any:
            try:
                return self._step(hooked, *args, **kwargs)
            except Exception as error:
                raise_if_ours(error, "the comparison")
                raise

        return recorded

    def on_exit(self, event: Exiting) -> None:
        if self.pid == os.getpid():
            self.pid, self.step.is_end = None, True
            self.partner.at_end(self.step)

    def _step(self, step: Callable, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        watched = self.optimizers.get(optimizer)
        if watched is None or any(each.groups for each in self.optimizers.values()):
            return pass_on(step, optimizer, *args, **kwargs)  # the inner one of two, as in ZeRO
        closure: Any = kwargs.get("closure") or (*args, None)[0]
        watched.groups, calls = optimizer.param_groups, 0

        def closure_then_record() -> Any:
            nonlocal calls
            loss, calls = closure(), calls + 1
            if calls == 1:
                self._before_update(watched)
            return loss

        try:
            if not watched.weights:
                return pass_on(step, optimizer, *args, **kwargs)
            if not callable(closure):
                self._before_update(watched)
            elif "closure" in kwargs:
                kwargs["closure"] = closure_then_record
            else:
                args = (closure_then_record, *args[1:])
            result = pass_on(step, optimizer, *args, **kwargs)
            if self.is_stepping:
                self.step.weights = flatten(watched.weights, watched.parts)
                self.step.is_searched = calls > 1
                self.partner.after_update(self.step, watched)
                self.step, self.inputs, watched.is_new = Step(self.step.number + 1), {}, False
            return result
        finally:
            self.is_stepping, watched.groups = False, []

    def _before_update(self, watched: Watched) -> None:
        step, weights, self.pid, self.is_stepping = self.step, watched.weights, os.getpid(), True
        if len(watched.parts) != len(weights):
            watched.is_new = True
        watched.parts = list(map(part_of, weights))
        step.ranks, step.gpus = max(len(link.ranks), 1), len({gpu for gpu, _ in link.accounts})
        step.settings = [
            {key: _plain(value) for key, value in group.items() if _is_numeric(value)}
            for group in watched.groups
        ]
        step.group_sizes = [len(group["params"]) for group in watched.groups]
        step.first_rates, step.ticks = watched.first_rates, watched.ticks
        step.optimizer_at, step.scheduler_at = watched.place, watched.scheduler_at
        step.stepped_at = user_line()
        with unsimulated():
            gradients = [weight.grad for weight in weights]
        for gradient in tensors_in(gradients):
            if edit := storage_notes(gradient).pop(EDITED, None):
                step.edited_at, step.is_reduced_by_hand = edit
        step.gradients = flatten(gradients, watched.parts)
        self.partner.before_update(step, watched)

    def _note_buffer(self, buffer: Any) -> None:
        """State that the script updates by itself, such as a running mean or a codebook."""
        if is_plain(buffer) and buffer.is_floating_point() and not _is_by_torchs_layers():
            self.step.buffers[user_line()] = _sketch(buffer).magnitude

    def _note_scalar(self, event: OpRan, result: Tensor) -> None:
        if event.name.endswith("_like") or event.name in ("view", "detach", "clone", "_to_copy"):
            return
        key = (place := user_line()), self.counts[place]
        self.counts[place] += 1
        with unsimulated():
            value = float(result)
            self.step.scalars[key] = self.step.scalars.get(key, 0.0) + value
            if event.name in ("div", "div_") and len(event.inputs) == 1:
                self.step.divisors[key] = event.call.args[1]


def _sketch(tensor: Tensor) -> Inputs:
    with unsimulated():
        values = local(tensor).double().nan_to_num(0, 0, 0)
        total, magnitude = float(values.sum()), float(values.abs().sum())
    return Inputs(tuple(tensor.shape), total, magnitude, batch_digest(tensor))


def _is_by_torchs_layers() -> bool:
    """Such as DDP's broadcast of the buffers."""
    owners = (owner(frame.f_code.co_filename) for frame, _ in stack())
    return next((whose for whose in owners if whose != "devicesafe"), "") == "torch"


def _is_numeric(value: object) -> bool:
    if isinstance(value, tuple):
        return bool(value) and all(map(_is_numeric, value))
    return isinstance(value, float) or (isinstance(value, Tensor) and value.numel() == 1)


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    with unsimulated():
        return float(value or 0)
