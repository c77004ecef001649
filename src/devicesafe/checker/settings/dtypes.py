"""Faults that float32 hides: the dtype setting, and errors caused by precision or determinism."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ...blame import summary
from ...errors import BadInput, CannotSimulate, DeviceError
from ...findings import RULE_FIXES
from ...places import Place, model_lines, stack, traceback_frames
from ...simulator.events import OpRan, stream
from ...simulator.placement import tensors_in, unsimulated
from ...simulator.shapes.hollow import lacks_values
from ...simulator.simulation import temporarily
from ..diagnosis.explain import explain
from ..diagnosis.strays import wrong_dtype
from ..inspection.source import return_line
from ..inspection.state import tensors_of
from ..inspection.tracing import Origin, origin_of
from ..modes import Mode
from ..report import Fault
from ..trial import EVALUATION_STEP, STEPS, Trial

# Matches torch's errors for a dtype that an op has no kernel for.
MISSING_KERNEL = re.compile(r"not implemented|unsupported|not support|low precision", re.IGNORECASE)


def in_dtype(trial: Trial, dtype: torch.dtype, autocast: bool = False) -> Iterator[Fault]:
    trial.build("cuda:0")
    if autocast:
        trial.mode = replace(trial.mode, autocast=dtype)
    else:
        trial.cast(dtype)
    try:
        for step in (0, EVALUATION_STEP):
            if _has_overflowed(trial.step(step)) and dtype == torch.float16:
                yield replace(_not_finite(trial, step, dtype), severity="warning")
    except Exception as error:
        if _is_missing_kernel(error):
            return  # a module need not work in a dtype that nobody asked for
        fault = _explain_mix(trial, error)
        if autocast and not isinstance(error, DeviceError):
            fault = _caused_by(trial.mode, error, explain(trial, error).place)
        if fault:  # correct code often fails in bfloat16, so that only warns
            yield replace(fault, severity="warning") if dtype == torch.bfloat16 else fault


def explain_in_mode(trial: Trial, error: Exception) -> Fault:
    """Explains an error, and blames the precision or determinism if it goes away without them."""
    fault, mode = explain(trial, error), trial.mode
    traced = _explain_mix(trial, error) if mode.weights and not _is_missing_kernel(error) else None
    if not fault.exception:
        return traced or fault
    if mode.deterministic and not _fails_at(fault.place, trial, replace(mode, deterministic=False)):
        return Fault("deterministic", fault.place, fault.message, RULE_FIXES["deterministic"])
    if mode.dtype and not _fails_at(fault.place, trial, Mode()):
        return traced or _caused_by(mode, error, fault.place)
    return fault


def overflow_in_mode(trial: Trial, output: Any) -> Fault | None:
    """A fault if the first output overflows in the check's 16-bit precision, but not in float32."""
    dtype = trial.mode.dtype
    if dtype not in (torch.float16, torch.bfloat16) or not _has_overflowed(output):
        return None
    fault = _not_finite(trial, 0, dtype)
    with contextlib.suppress(Exception), _rebuilt(trial, Mode()):
        if not _has_overflowed(trial.step(0)):
            return fault
    return None


@contextlib.contextmanager
def _rebuilt(trial: Trial, mode: Mode) -> Iterator[None]:
    with (
        temporarily(trial, "mode", mode),
        temporarily(trial, "dtype", None),
        temporarily(trial, "module", trial.module),
    ):
        trial.build(trial.device or "cuda:0")
        yield


def _fails_at(place: Place, trial: Trial, mode: Mode) -> bool:
    try:
        with _rebuilt(trial, mode):
            for step in range(len(STEPS)):
                trial.step(step)
    except Exception as error:
        return next(model_lines(traceback_frames(error)), trial.place) == place
    return False


def _is_missing_kernel(error: Exception) -> bool:
    """Whether the error says that an op has no kernel for a dtype."""
    if isinstance(error, DeviceError):
        return error.rule in ("no_kernel", "attention")
    return not isinstance(error, BadInput | CannotSimulate) and bool(
        MISSING_KERNEL.search(str(error))
    )


def _caused_by(mode: Mode, error: Exception, place: Place) -> Fault:
    how = f"in {_name(mode.weights)}" if mode.weights else f"under {_name(mode.autocast)} autocast"
    message = f"This fails {how}. {summary(error)}"
    if "without overflow" in str(error):
        return Fault("overflow", place, message, "Take the constant from torch.finfo(x.dtype).")
    if _is_missing_kernel(error):
        return Fault("no_kernel", place, message, RULE_FIXES["no_kernel"])
    fix = "Cast the operands to one dtype, as in .to(other.dtype), or compute this in float32"
    if mode.weights:
        return Fault("dtype_mix", place, message, f"{fix}.")
    return Fault("autocast", place, message, f'{fix} under autocast("cuda", enabled=False).')


def _explain_mix(trial: Trial, error: Exception) -> Fault | None:
    """The fault if the module mixed dtypes or overflowed, and otherwise None."""
    frames = traceback_frames(error)
    if isinstance(error, DeviceError | BadInput | CannotSimulate):
        fault = explain(trial, error)
        if fault.kind != "dtype_mix":
            return fault
        return _trace_stray(trial, list(tensors_in(getattr(error, "operands", ()))), error) or fault
    if "without overflow" in str(error):
        return _caused_by(Mode(trial.dtype), error, next(model_lines(frames), trial.place))
    for frame, _ in frames:  # the innermost frame with tensors has the operands
        if operands := list(tensors_in(frame.f_locals.values())):
            return _trace_stray(trial, operands, error)
    return None


def _trace_stray(trial: Trial, operands: list[Tensor], error: Exception) -> Fault | None:
    strays = [t for t in operands if t.is_floating_point() and t.dtype != trial.dtype]
    if not strays or trial.dtype is None:
        return None
    return wrong_dtype(trial, max(strays, key=Tensor.dim), traceback_frames(error))


def _has_overflowed(output: Any) -> bool:
    """Whether the output has NaN or +inf. Masked scores hold -inf on purpose, so it is allowed."""
    with unsimulated():
        tensors = [
            t.to_dense()
            for t in tensors_of(output)
            if t.is_floating_point() and not lacks_values(t)
        ]
        return any((t.isnan() | t.isposinf()).any() for t in tensors)


def _not_finite(trial: Trial, step: int, dtype: torch.dtype) -> Fault:
    """Repeats a forward pass, and follows NaN and infinity from where they start to the output."""
    started: dict[Origin, Place] = {}

    def on_op(event: OpRan) -> None:
        inherited = [
            started[origin] for origin in map(origin_of, event.inputs) if origin in started
        ]
        for tensor in (*event.outputs, *event.written):
            if tensor.is_floating_point() and not tensor.to_dense().isfinite().all():
                started[origin_of(tensor)] = (*inherited, *model_lines(stack()), trial.place)[0]
            elif event.written:
                started.pop(origin_of(tensor), None)

    place = return_line(trial.module)
    with contextlib.suppress(Exception), stream.listening(SimpleNamespace(on_op=on_op)):
        with trial.begin(step):
            origins = map(origin_of, tensors_of(trial.forward(trial.batch(step))))
        place = next((started[origin] for origin in origins if origin in started), place)
    message = f"In {_name(dtype)} the output holds NaN or infinity, which starts here."
    return Fault("not_finite", place, message, "Compute sums, norms and small epsilons in float32.")


def _name(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")
