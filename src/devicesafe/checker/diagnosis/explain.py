"""Turns an exception into a fault: the line to change, and how."""

import os

import torch

from ...blame import reason_not_simulated, shortened, summary
from ...errors import BadInput, CannotSimulate, DeviceError, unsupported
from ...findings import RULE_FIXES, Kind, kind_of_rule
from ...places import model_lines, owner, traceback_frames
from ...simulator.placement import device_of, tensors_in
from ...simulator.simulation import CPU, device_name, simulations, thread
from ..inspection import state
from ..inspection.tracing import last_assignment, origin_of
from ..report import Fault
from ..trial import Skip, Trial
from .strays import Frames, wrong_device

# For these rules, blame the line that created the operand, and not the call.
_ABOUT_AN_OPERAND = ("cpu_argument", "generator", "gradient", "numpy")
_TORCH_CUDA = os.path.dirname(torch.cuda.__file__)


def explain(trial: Trial, error: Exception, frames: Frames | None = None) -> Fault:
    if isinstance(error, BadInput | CannotSimulate | Skip):
        raise error
    if reason := reason_not_simulated(error):
        raise CannotSimulate(reason) from error
    frames = frames or traceback_frames(error)
    if isinstance(error, DeviceError):
        return _device_error(trial, error, frames)
    place = next(model_lines(frames), None)
    file = frames[0][0].f_code.co_filename
    importing = any(
        frame.f_code.co_name == "<module>" and owner(frame.f_code.co_filename) == "library"
        for frame, _ in frames
    )
    needs_cuda = importing or isinstance(error, ImportError) or _TORCH_CUDA in file
    if needs_cuda and simulations:
        unsupported(f"the call at {place or trial.place}: {summary(error)}")
    inspecting = any(frame.f_globals is vars(state) for frame, _ in frames)
    in_checker = not place and owner(file) == "devicesafe" and not isinstance(error, RuntimeError)
    if inspecting or in_checker:
        unsupported(f"this module: the checker itself failed with {summary(error)}")
    kind: Kind = "exception"
    fix = "Change this line: it works on the plain CPU, but not in this setting."
    if "Broadcast" in str(error) and "inplace" in str(error):
        kind = "replica"
        fix = "Do not change a parameter in place in forward: a replica's parameters are views."
    return Fault(kind, place or trial.place, summary(error), fix, exception=summary(error))


def _device_error(trial: Trial, error: DeviceError, frames: Frames) -> Fault:
    tensors = list(tensors_in(error.operands))
    if error.rule == "mix" and tensors:
        expected = trial.device or device_name(thread.current)
        strays = [tensor for tensor in tensors if device_name(device_of(tensor)) != expected]
        stray = min(strays, key=lambda tensor: device_of(tensor) != CPU)
        return wrong_device(trial, stray, expected, frames)

    kind = kind_of_rule(error.rule)
    # An error in backward has no model code on its stack, so use the matching forward line.
    forward = error.place or getattr(error, "forward_line", None)
    used = place = next(model_lines(frames), forward or trial.place)
    message, name = shortened(str(error)).rstrip(". "), None
    if kind not in _ABOUT_AN_OPERAND:
        in_backward = forward and not any(model_lines(frames))
        prefix = "The backward pass of this line fails: " if in_backward else ""
        return Fault(kind, place, f"{prefix}{message}.", RULE_FIXES[kind])
    if tensors:
        origin = origin_of(tensors[0])
        while origin.lines[:1] == (used,) and origin.parents:  # skip what torch itself derived
            origin = origin.parents[0].origin
        if origin.lines and origin.call == trial.tracer.call:
            place = origin.lines[0]
    for slot in state.slots(trial.module):
        assignment = last_assignment(slot.layer, slot.key)
        if assignment and any(_is_same(slot.value, operand) for operand in error.operands):
            place, name = assignment.place, slot.name
    if place != used and any(model_lines(frames)):
        message += f", at {used}"
    message = f"`{name}`: {message}." if name else f"{message}."
    return Fault(kind, place, message, RULE_FIXES[kind], name)


def _is_same(one: object, other: object) -> bool:
    if isinstance(one, torch.Generator) and isinstance(other, torch.Generator):
        return one._cdata == other._cdata  # type: ignore[attr-defined]  # ops get a new wrapper
    return one is other
