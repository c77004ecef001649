"""Records where each tensor was created and where each module attribute was set."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from ...errors import DeviceError
from ...internals import replace
from ...places import Place, model_lines, owner, stack
from ...simulator.events import OpRan, stream
from ...simulator.placement import device_of, storage_notes
from .state import ASSIGNMENTS, Slot

BUILDING = 0  # the value of `Tracer.call` before the first forward call


class Parent(NamedTuple):
    origin: "Origin"
    device: int
    dtype: torch.dtype
    is_scalar: bool


@dataclass(eq=False)
class Origin:
    """Where a tensor's storage was created, and from which tensors. Views share it."""

    lines: tuple[Place, ...] = ()  # innermost first; none if it was made before tracing began
    call: int = BUILDING
    parents: list[Parent] = field(default_factory=list)
    written: Place | None = None  # the latest in-place change during a call


class Assignment(NamedTuple):
    place: Place
    call: int
    by_torch: bool  # as when weight_norm's hook sets `weight`
    on_original: bool  # a replica's thread set it on the original module


class View(NamedTuple):
    """A reshape, with the size of the first dimension before and after it."""

    place: Place
    before: int
    after: int


def origin_of(tensor: Tensor) -> Origin:
    return storage_notes(tensor).setdefault("_origin", Origin())


def last_assignment(layer: nn.Module, key: str) -> Assignment | None:
    return vars(layer).get(ASSIGNMENTS, {}).get(key)


def last_change(slot: Slot) -> Place | None:
    """The line that last changed a slot, in place or by assignment."""
    origin = origin_of(slot.value) if isinstance(slot.value, Tensor) else Origin()
    assignment = last_assignment(slot.layer, slot.key)
    if assignment and assignment.call != BUILDING:
        return assignment.place
    made_in_call = origin.lines[0] if origin.lines and origin.call != BUILDING else None
    return origin.written or made_in_call or (assignment.place if assignment else None)


class Tracer:
    def __init__(self) -> None:
        self.call = BUILDING
        self.in_replica = False
        self.squeezes: dict[tuple[Place, ...], int] = {}  # the fewest dimensions left, by line
        self.views: list[View] = []
        self.collective: Place | None = None  # the latest call that exchanged tensors
        self.listed_parameters: Place | None = None  # where a replica asked for its parameters
        self.node_lines: dict[int, Place] = {}  # what made each autograd node, by its number
        self.latest_node = -1

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        def note_place(node: Any) -> None:
            node.made_at = next(model_lines(stack()), None)

        def named_parameters(layer: nn.Module, *args: Any, **kwargs: Any) -> Iterator:
            if getattr(layer, "_is_replica", False):
                self.listed_parameters = next(model_lines(stack()), None)
            return list_parameters(layer, *args, **kwargs)

        def note_node(error: Any, *args: Any, **kwargs: Any) -> None:
            make_error(error, *args, **kwargs)
            if node := torch._C._current_autograd_node():
                error.forward_line = self.node_lines.get(node._sequence_nr())

        list_parameters, make_error = nn.Module.named_parameters, DeviceError.__init__
        with contextlib.ExitStack() as undo:
            # Compiled TorchScript would run unchecked, and has no lines to blame.
            replace(undo, "torch.jit._state:_enabled.enabled", False)
            undo.enter_context(mock.patch.object(DeviceError, "__init__", note_node))
            undo.enter_context(mock.patch.object(nn.Module, "named_parameters", named_parameters))
            undo.enter_context(stream.listening(self))
            replace(undo, "torch.autograd.function:BackwardCFunction.__init__", note_place)
            for name in ("__setattr__", "register_buffer", "register_parameter", "add_module"):
                noting = self._noting(getattr(nn.Module, name))
                undo.enter_context(mock.patch.object(nn.Module, name, noting))
            yield

    def on_op(self, event: OpRan) -> None:
        op, inputs, outputs, written, *_ = event
        lines = tuple(itertools.islice(model_lines(stack()), 4))
        if op == "lift_fresh":  # torch.tensor and from_numpy: the input is the new tensor itself
            inputs = []
        # Backward formulas have no line, and their ancestry would only take up memory.
        parents = [
            Parent(origin_of(t), device_of(t), t.dtype, not t.dim()) for t in inputs if lines
        ]
        for tensor in outputs:
            storage_notes(tensor).setdefault("_origin", Origin(lines, self.call, parents))
        if lines and self.call != BUILDING:
            # Autograd numbers an op's node just before the op gets here.
            if (node := torch.autograd._get_sequence_nr() - 1) != self.latest_node:
                self.latest_node, self.node_lines[node] = node, lines[0]
            for tensor in written:
                origin_of(tensor).written = lines[0]
            if op.startswith(("allgather", "_allgather", "allreduce", "alltoall", "broadcast_")):
                self.collective = lines[0]
            if op in ("view", "_unsafe_view") and inputs[0].dim() and outputs[0].dim():
                self.views.append(View(lines[0], len(inputs[0]), len(outputs[0])))
            if op in ("squeeze", "squeeze_"):  # reads the result, since squeeze_ changes its input
                left = min(outputs[0].dim(), self.squeezes.get(lines, outputs[0].dim()))
                self.squeezes[lines] = left

    def _noting(self, method: Callable) -> Callable:
        def noting(layer: nn.Module, name: str, *args: Any, **kwargs: Any) -> None:
            method(layer, name, *args, **kwargs)
            if place := next(model_lines(stack()), None):
                by_torch = owner(sys._getframe(1).f_code.co_filename) == "torch"
                on_original = self.in_replica and not getattr(layer, "_is_replica", False)
                # Replicas share this dictionary with their original, so it outlives them.
                assignments = vars(layer).setdefault(ASSIGNMENTS, {})
                assignments[name] = Assignment(place, self.call, by_torch, on_original)

        return noting


@contextlib.contextmanager
def on_each_line(action: Callable[[Place], None]) -> Iterator[None]:
    """Calls `action` before each line of model code that this thread runs."""

    def trace(frame: FrameType, event: str, _: object) -> Any:
        if event == "line":
            action(Place(frame.f_code.co_filename, frame.f_lineno))
        return trace if event != "call" or any(model_lines([(frame, 1)])) else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


def last_shared_line(one: list[Place], other: list[Place]) -> Place | None:
    """The last line that two runs share before their control flow differs."""
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    shared = [line for line, _ in pairs]
    return shared[-1] if shared else None
