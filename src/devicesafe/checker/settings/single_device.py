"""The settings with one device: the plain CPU, and a GPU other than the first."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn

from ...errors import DeviceError
from ...places import stack
from ...simulator.simulation import simulations, temporarily
from ..diagnosis.explain import explain
from ..inspection.state import Slot, tensor_slots, tensors_of
from ..inspection.tracing import last_assignment, origin_of
from ..modes import Mode
from ..report import Fault
from ..trial import EVALUATION_STEP, STEPS, Trial, backward
from .dtypes import explain_in_mode, overflow_in_mode
from .graphs import GraphWatch

GPU = "cuda:1"  # cuda:0 stays the current device, so that a bare .cuda() causes a mix


def on_cpu(trial: Trial) -> Iterator[Fault]:
    """Runs without virtual GPUs and in float32, to tell a device bug from any other bug."""
    trial.mode = Mode()
    trial.build("cpu")
    for step in range(len(STEPS)):
        trial.step(step)
    yield from ()


def on_gpu(trial: Trial) -> Iterator[Fault]:
    """Runs three training steps and one evaluation step on one GPU."""
    trial.build(GPU)
    try:
        yield from _steps(trial)
    except Exception as error:
        yield explain_in_mode(trial, error)


def _steps(trial: Trial) -> Iterator[Fault]:
    watch = GraphWatch(trial)
    for step in range(len(STEPS)):
        with trial.begin(step):
            watch.before()
            try:
                output = trial.forward(trial.batch(step))
            except DeviceError as error:
                yield explain_in_mode(trial, error)
                yield from _all_stray_tensors(trial, step)
                return
            if fault := watch.after(output):
                yield fault
                return
            backward(output)
        if step == 0 and (fault := overflow_in_mode(trial, output)):
            yield fault
            return


def _all_stray_tensors(trial: Trial, step: int) -> list[Fault]:
    """Repeats a step with mixed devices allowed, to report every tensor on a wrong device."""
    faults: list[Fault] = []

    def note(error: DeviceError) -> None:
        if len(faults) < 100:
            faults.append(explain(trial, error, list(stack())))

    with temporarily(simulations[-1], "on_mix", note), contextlib.suppress(Exception):
        trial.forward(trial.batch(step))
    return faults


def after_cpu(trial: Trial) -> Iterator[Fault]:
    """Runs a step on the CPU and then moves the module, to find caches that do not move."""
    module = trial.build("cpu")
    # Errors are ignored: a module may need a GPU, or its autocast and 16-bit kernels.
    with contextlib.suppress(Exception if trial.mode.dtype else DeviceError):
        trial.step(0)
    trial.device, tied = GPU, _sharing_memory(module)
    module.to(GPU)
    still_tied = _sharing_memory(module)
    for (first, second), pair in tied.items():
        if (first, second) not in still_tied:
            message = f"`{first}` and `{second}` share memory on the CPU, but not after a move."
            fix = "Assign the Parameter itself to tie them, or .clone() to keep them apart."
            made = filter(None, (last_assignment(slot.layer, slot.key) for slot in pair))
            places = [each.place for each in sorted(made, key=lambda a: (not a.by_torch, a.place))]
            yield Fault("untied", places[-1] if places else trial.place, message, fix, second)
            return
    trial.step(1)
    trial.step(EVALUATION_STEP)

    # A loss has no parameters, so its backward runs only if its inputs require gradients.
    with trial.begin(2):
        batch = trial.batch(2)
        for tensor in tensors_of(batch):
            tensor.requires_grad_(tensor.is_floating_point())
        try:
            backward(trial.forward(batch))
        except DeviceError as error:
            fault = explain(trial, error)
            if fault.kind not in ("deterministic", "rnn_mode", "no_kernel"):
                yield fault
            elif not any(parameter.requires_grad for parameter in module.parameters()):
                # Some backward kernels are missing, and only the caller knows if it needs them.
                fault.message = f"If the inputs need gradients: {fault.message}"
                yield replace(fault, severity="warning")
        except (RuntimeError, ValueError, AssertionError):
            return  # it need not be differentiable in its inputs


def _sharing_memory(module: nn.Module) -> dict[tuple[str, str], tuple[Slot, Slot]]:
    """The pairs of parameters and buffers that share memory and get updated, by their names."""
    first: dict[int, Slot] = {}
    pairs = {}
    for slot in tensor_slots(module):
        tensor = slot.value
        if (slot.is_parameter or slot.is_buffer) and tensor.layout == torch.strided:
            other = first.setdefault(tensor.data_ptr(), slot)
            changes = tensor.requires_grad or other.value.requires_grad or origin_of(tensor).written
            if other is not slot and tensor.numel() and changes:
                pairs[other.name, slot.name] = other, slot
    return pairs
