"""Traces a stray tensor, one with the wrong device or dtype, to the line that must change."""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torch import Tensor, nn

from ...findings import REGISTER_A_BUFFER, Kind
from ...places import Place, model_lines, owner
from ...simulator.placement import device_of
from ...simulator.simulation import CPU, device_name
from ..inspection.source import cache_test, caller_chooses
from ..inspection.state import Slot, contents, has_values, slots, tensor_slots, tensors_of
from ..inspection.tracing import BUILDING, Origin, Parent, last_assignment, origin_of
from ..report import Fault
from ..trial import Trial

Frames = list[tuple[FrameType, int]]

FIXES = {
    "attribute": REGISTER_A_BUFFER,
    "layers": "Keep the layers in an nn.ModuleList or nn.ModuleDict.",
    "parameters": "Keep the parameters in an nn.ParameterList or nn.ParameterDict.",
    "derived": "Keep only the nn.Parameter, with no .to() after it, and derive this in forward.",
    "cache": "Rebuild the cache when the input's {0} differs, or key it by {0}.",
    "constant": "Register it as a buffer, or convert it here with .to(x.{0}).",
    "default": "Default to None, and make the tensor with the input's {0}.",
    "alias": "Use the registered name, and keep no second reference to it.",
    "local": "Take its {0} from the input: pass {0}=x.{0}.",
    "layer": "Build the layer once, in __init__.",
    "bound": "Make it a method or a submodule, so that each replica uses its own copy.",
    "shared": "Return the value instead of storing it where all replicas share it.",
}
# The causes that have a more specific kind than device_mix or dtype_mix.
KINDS: dict[str, Kind] = {
    "layers": "unregistered",
    "parameters": "unregistered",
    "derived": "unregistered",
    "layer": "unregistered",
    "cache": "stale_cache",
    "alias": "shared_state",
    "bound": "shared_state",
    "shared": "shared_state",
}


def wrong_device(trial: Trial, tensor: Tensor, expected: str, frames: Frames) -> Fault:
    device = device_of(tensor)

    def inherited(parent: Parent) -> bool:
        return parent.device == device and not (device == CPU and parent.is_scalar and tensor.dim())

    problem = f"is on {device_name(device)}, but is used on {expected}"
    return _trace(trial, tensor, inherited, "device", problem, frames)


def wrong_dtype(trial: Trial, tensor: Tensor, frames: Frames) -> Fault:
    def inherited(parent: Parent) -> bool:
        return parent.dtype == tensor.dtype and not (parent.is_scalar and tensor.dim())

    problem = f"is {tensor.dtype}, but is used with {trial.dtype}".replace("torch.", "")
    return _trace(trial, tensor, inherited, "dtype", problem, frames)


def _trace(
    trial: Trial,
    tensor: Tensor,
    inherited: Callable[[Parent], bool],
    aspect: str,
    problem: str,
    frames: Frames,
) -> Fault:
    used = next(model_lines(frames), trial.place)
    held = {origin_of(slot.value): slot for slot in reversed(tensor_slots(trial.module))}
    shared = _shared_tensors(trial.module, frames)
    ancestry = list(_ancestry(origin_of(tensor), inherited))
    older = [origin for origin in ancestry if origin.call != trial.tracer.call or not origin.call]
    origin = next((o for o in older if o in held or o in shared), (older or ancestry[-1:])[0])
    slot = held.get(origin)
    name = slot.name if slot else shared.get(origin)
    made = origin.lines[0] if origin.lines else used
    chosen = origin.lines[1] if origin.lines[1:] and caller_chooses(made, aspect) else made

    if not older:
        whole = tensor if tensor._base is None else tensor._base
        place, cause = chosen, "layer" if isinstance(whole, nn.Parameter) else "local"
        name = name or next((held[o].name for o in ancestry if o in held), None)
    elif slot and trial.device is None and (slot.is_parameter or slot.is_buffer):
        return _reached_original(trial, slot, frames)
    elif slot and (found := _held_by_module(trial, slot, origin)):
        place, cause = found
    elif origin.call != BUILDING and origin.lines:
        key = slot.key if slot else (name or "").partition("[")[0].rpartition(".")[2]
        tests = (cache_test(line, key) for line in origin.lines)
        place, cause = next(filter(None, tests), chosen), "cache"
    elif origin.lines and origin in _default_arguments(trial.module, frames):
        place, cause = made, "default"
    else:  # a global, which cannot be created on every device at once
        place, cause = used, "constant"

    subject = f"`{name}`" if name else "The tensor"
    if origin.lines and made != place:
        subject += f", made at {made},"
    elif origin.lines and not name:
        subject += " made here"
    where_used = "" if used == place else f" at {used}"
    kind = KINDS.get(cause, "device_mix" if aspect == "device" else "dtype_mix")
    return Fault(
        kind, place, f"{subject} {problem}{where_used}.", FIXES[cause].format(aspect), name
    )


def _ancestry(origin: Origin, inherited: Callable[[Parent], bool]) -> Iterator[Origin]:
    """A tensor's origin, then that of the tensor it got its device or dtype from, and so on."""
    yield origin
    while parent := next(filter(inherited, origin.parents), None):
        origin = parent.origin
        yield origin


def _held_by_module(trial: Trial, slot: Slot, origin: Origin) -> tuple[Place, str] | None:
    """The line and the cause for a tensor that the module holds. None for a cache."""
    assignment = last_assignment(slot.layer, slot.key)
    if assignment and assignment.on_original:
        return assignment.place, "shared"
    if origin.call != BUILDING:
        return None
    place = assignment.place if assignment else (*origin.lines, trial.place)[0]
    inside = [value for _, value in contents(getattr(slot.layer, slot.key))]
    if any(isinstance(value, nn.Module) for value in inside):
        return place, "layers"
    if isinstance(slot.value, nn.Parameter):
        return place, "parameters"
    return place, "derived" if slot.value.requires_grad else "attribute"


def _reached_original(trial: Trial, stray: Slot, frames: Frames) -> Fault:
    """Finds the attribute through which a replica used a tensor of the original module."""
    used = next(model_lines(frames), trial.place)
    problem = f"makes every replica use the original module's `{stray.name}` on cuda:0"
    running = {frame.f_code for frame, _ in frames}
    for slot in slots(trial.module):
        assignment = last_assignment(slot.layer, slot.key)
        if slot.is_parameter or slot.is_buffer or not assignment or assignment.by_torch:
            continue
        holds = isinstance(slot.value, Tensor | nn.Module) and any(
            origin_of(tensor) is origin_of(stray.value) for tensor in tensors_of(slot.value)
        )
        if holds or _code_of(slot.value) in running:
            cause = "layers" if isinstance(slot.value, nn.Module) else "alias" if holds else "bound"
            message = f"`{slot.name}` {problem}, at {used}."
            return Fault(KINDS[cause], assignment.place, message, FIXES[cause], slot.name)
    return Fault("shared_state", used, f"A hook or closure {problem}.", FIXES["bound"], stray.name)


def _code_of(value: Any) -> object:
    while isinstance(value, functools.partial):
        value = value.func
    return getattr(value, "__code__", None) if inspect.isroutine(value) else None


def _shared_values(module: nn.Module, frames: Frames) -> list[tuple[str, Any]]:
    """The class attributes of the module's layers and the running code's globals, by name."""
    spaces = [("", f.f_globals) for f, _ in frames if owner(f.f_code.co_filename) == "user"]
    classes = {kind for layer in module.modules() for kind in type(layer).__mro__}
    return [
        (prefix + key, item)
        for prefix, space in (*spaces, *((f"{kind.__name__}.", vars(kind)) for kind in classes))
        for key, item in list(space.items())
        if not key.startswith("__") or inspect.isfunction(item)
    ]


def _shared_tensors(module: nn.Module, frames: Frames) -> dict[Origin, str]:
    return {
        origin_of(value): name
        for key, item in _shared_values(module, frames)
        for name, value in contents(item, key, depth=2)
        if has_values(value)
    }


def _default_arguments(module: nn.Module, frames: Frames) -> set[Origin]:
    values = (item for _, item in _shared_values(module, frames))
    functions = [inspect.unwrap(item) for item in values if inspect.isroutine(item)]
    defaults = [(f.__defaults__, f.__kwdefaults__) for f in functions if inspect.isfunction(f)]
    return {origin_of(tensor) for pair in defaults for tensor in tensors_of(pair)}
