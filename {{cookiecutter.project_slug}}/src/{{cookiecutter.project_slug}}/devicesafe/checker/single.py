"""The settings with one device: the plain CPU, a GPU other than the first, and other dtypes."""

import contextlib
from collections.abc import Iterator

import torch

from ..errors import DeviceError
from ..places import model_lines, stack, unwound
from ..simulator.placement import setting, simulations
from .explain import explain, explain_dtype, summary
from .graphs import GraphWatch
from .report import Fault
from .state import tensors_of
from .trial import STEPS, Trial, backward

GPU = "cuda:1"  # while cuda:0 stays the current device, so that a bare .cuda() shows


def on_cpu(trial: Trial) -> Iterator[Fault]:
    """Runs outside the simulation, to tell a device bug from any other."""
    trial.build("cpu")
    for step in range(len(STEPS)):
        trial.step(step)
    yield from ()


def on_gpu(trial: Trial) -> Iterator[Fault]:
    trial.build(GPU)
    watch = GraphWatch(trial)
    for step in range(len(STEPS)):
        with trial.begin(step):
            watch.before()
            try:
                output = trial.forward(trial.batch(step))
            except DeviceError as error:
                yield explain(trial, error)
                yield from _further_strays(trial, step)
                return
            if fault := watch.after(output):
                yield fault
                return
            backward(output)


def _further_strays(trial: Trial, step: int) -> list[Fault]:
    """Repeats a step and lets devices mix, so that one report has all of its stray tensors."""
    faults = []

    def note(error: DeviceError) -> None:
        if len(faults) < 100:
            faults.append(explain(trial, error, list(stack())))

    with setting(simulations[-1], "on_mix", note), contextlib.suppress(Exception):
        trial.forward(trial.batch(step))
    return faults


def after_cpu(trial: Trial) -> Iterator[Fault]:
    """A first call on the CPU fills the caches that a move then leaves behind."""
    module = trial.build("cpu")
    with contextlib.suppress(DeviceError):  # a module may insist on a GPU
        trial.step(0)
    trial.device = GPU
    module.to(GPU)
    trial.step(1)
    trial.step(3)

    # A loss has no parameters, so only gradients for its inputs take it through backward.
    with trial.begin(2):
        batch = trial.batch(2)
        for tensor in tensors_of(batch):
            tensor.requires_grad_(tensor.is_floating_point())
        try:
            backward(trial.forward(batch))
        except DeviceError as error:
            yield explain(trial, error)
        except (RuntimeError, ValueError, AssertionError):
            return  # it need not be differentiable in its inputs


def in_dtype(trial: Trial, dtype: torch.dtype, autocast: bool = False) -> Iterator[Fault]:
    module = trial.build("cuda:0")
    if not autocast:
        trial.dtype = dtype
        # As .half() does. Module.to(dtype) would also make complex parameters real.
        module._apply(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)
    try:
        for step in (0, 3):
            with trial.begin(step):
                with torch.autocast("cuda", dtype, enabled=autocast):
                    output = trial.forward(trial.batch(step))
                backward(output)
    except Exception as error:
        trial.dtype = dtype
        if fault := explain_dtype(trial, error):
            # Correct code often fails in these, and the CPU's autocast is not quite CUDA's.
            if autocast or dtype == torch.bfloat16:
                fault.severity = "warning"
            if autocast and not isinstance(error, DeviceError):
                fault.place = next(model_lines(unwound(error)), fault.place)
                fault.message = f"This may fail under autocast. {summary(error)}"
                fault.fix = "Cast the operands to one dtype."
            yield fault
