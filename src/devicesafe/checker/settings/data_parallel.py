"""The DataParallel setting: compares it with one device that runs the same chunks.

The reference starts every chunk from the same state and keeps the state after the first chunk, as
DataParallel does for in-place changes. So BatchNorm, dropout and pairwise terms agree, and any
difference comes from state that DataParallel discards.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import CannotSimulate, DeviceError
from ...places import Place
from ..diagnosis.explain import explain
from ..inspection.source import return_line
from ..inspection.state import Slot, Snapshot, all_same, cpu_copy, cpu_tensors_of, tensors_of
from ..inspection.tracing import BUILDING, last_assignment, last_shared_line, on_each_line
from ..report import Fault
from ..trial import STEPS, Skip, Trial, backward, seed
from .replicas import Failed, Replicas, written_to_original
from .splitting import (
    badly_gathered_output,
    badly_scattered_argument,
    badly_scattered_samples,
    squeezed_batch,
)

IN_PLACE = "Keep it in a buffer and update that in place, or take and return it as an argument."


class Step(NamedTuple):
    outputs: list[Tensor]
    gradients: list[Tensor | None]
    state: Snapshot
    last_chunk: dict[str, Any]  # the state that the last chunk would have left


def under_data_parallel(trial: Trial) -> Iterator[Fault]:
    start = Snapshot(trial.build("cuda:0"))
    batch = trial.batch(0)
    if fault := badly_scattered_samples(trial, start):
        yield fault
        return
    if any(not t.dim() for t in tensors_of(batch)) or len(batch.split(2, 0)) < 2:
        raise Skip("the inputs have no batch to split")
    if fault := badly_scattered_argument(trial, start):
        yield fault
        return
    for gpus in dict.fromkeys((trial.gpus, 2)):  # fewer replicas get more rows each
        try:
            expected = _on_one_device(trial, start, gpus)
            break
        except (DeviceError, CannotSimulate):
            raise
        except Exception as error:
            start.restore()
            if fault := _depends_on_batch_size(trial, error):
                yield fault
                return
    else:
        raise Skip("the module does not accept a part of this batch")

    replicas = Replicas(trial, gpus)
    try:
        found = _on_replicas(trial, start, replicas)
    except Failed as failed:
        yield failed.fault
        return
    if replicas.bad_gather:
        yield replicas.bad_gather
    trial.device = "cuda:0"
    difference = _first_difference(expected, found)
    if difference and not _first_difference(expected, _on_one_device(trial, start, gpus)):
        yield _explain_difference(trial, difference, expected, found, gpus)
        return
    yield from _lost_without_effect(trial, expected, found, gpus)
    yield from _kept_from_first_replica(trial, expected[1], gpus)
    if fault := badly_gathered_output(trial, start):
        yield fault
    start.restore()
    if race := replicas.race(trial.batch(0)):
        yield race


def _on_one_device(trial: Trial, start: Snapshot, gpus: int) -> list[Step]:
    start.restore()
    steps = []
    for step in range(len(STEPS)):
        with trial.begin(step):
            before = Snapshot(trial.module)
            outputs: list[list[Tensor]] = []
            for chunk in reversed(trial.batch(step).split(gpus, 0)):
                before.restore()
                seed(step)
                output = trial.forward(chunk)
                outputs.insert(0, cpu_tensors_of(output))
                backward(output)
                if len(outputs) == 1:
                    last_chunk = Snapshot(trial.module).values
        steps.append(_record(trial, outputs, last_chunk))
    return steps


def _on_replicas(trial: Trial, start: Snapshot, replicas: Replicas) -> list[Step]:
    start.restore()
    steps = []
    for step in range(len(STEPS)):
        with trial.begin(step):
            gathered, outputs = replicas.run(trial.batch(step), step)
            backward(gathered)
        steps.append(_record(trial, outputs, {}))
    return steps


def _record(trial: Trial, outputs: list, last_chunk: dict[str, Any]) -> Step:
    tensors = [tensor for output in outputs for tensor in cpu_tensors_of(output)]
    # An unused parameter's gradient is zeros under DataParallel, and None on one device.
    parameters = trial.module.parameters()
    gradients = [cpu_copy(torch.zeros_like(p) if p.grad is None else p.grad) for p in parameters]
    return Step(tensors, gradients, Snapshot(trial.module), last_chunk)


def _first_difference(expected: list[Step], found: list[Step]) -> str | None:
    for number, (ours, theirs) in enumerate(zip(expected, found, strict=True)):
        when = f"in training step {number + 1}" if STEPS[number] else "in evaluation"
        if not all_same(ours.outputs, theirs.outputs):
            return f"the output {when} differs from one device's"
        if not all_same(ours.gradients, theirs.gradients):
            return f"the gradients {when} differ from one device's"
    return None


def _depends_on_batch_size(trial: Trial, error: Exception) -> Fault | None:
    """Explains an error on a chunk of the batch, unless the module just needs more rows."""
    batch = trial.batch(0)
    if batch.rows and (fault := squeezed_batch(trial)):
        return fault
    tensors = tensors_of(batch)
    if not batch.rows or (len(tensors) > 1 and any(t.shape[1:] == (len(t),) for t in tensors)):
        return None  # not a batch: perhaps a graph's nodes and its adjacency matrix
    try:
        backward(trial.forward(batch.doubled()))
    except Exception:
        fault = explain(trial, error)
        fault.message = f"This fails on a replica's part of the batch. {fault.message}"
        fault.kind, fault.fix = "batch_size", "Take the batch size from the input."
        return fault
    return None


def _lost(expected: list[Step], found: list[Step]) -> list[Slot]:
    """The state that the model assigns on one device, but that is lost under DataParallel."""
    state = expected[2].state
    changed = [state.slots[name] for name in state.differences(found[2].state.values)]
    assignments = ((slot, last_assignment(slot.layer, slot.key)) for slot in changed)
    return [slot for slot, made in assignments if made and made.call and not made.by_torch]


def _accumulating(trial: Trial, state: Snapshot, gpus: int) -> list[str]:
    """The names of the state that changes again if a call is repeated, unlike a cache."""
    state.restore()
    trial.module.train()
    snapshots = []
    for _ in range(2):
        chunk = trial.batch(0).split(gpus, 0)[0]
        seed(0)
        trial.forward(chunk)
        snapshots.append(Snapshot(trial.module))
    return snapshots[1].differences(snapshots[0].values)


def _explain_difference(
    trial: Trial, difference: str, expected: list[Step], found: list[Step], gpus: int
) -> Fault:
    if fault := written_to_original(trial):
        return fault
    problem = f"is set on replicas, which DataParallel discards, so {difference}."
    if lost := _lost(expected, found):
        accumulating = _accumulating(trial, expected[2].state, gpus)
        varying = expected[2].state.differences(expected[1].state.values)
        slot = max(lost, key=lambda slot: (slot.name in accumulating, slot.name in varying))
        return trial.fault_in(slot, "lost_state", problem, IN_PLACE)
    for layer_name, layer in trial.module.named_modules():
        for key in set(layer._modules) | set(vars(layer)):
            made = last_assignment(layer, key)
            if made and made.call != BUILDING and not made.by_torch:
                name = f"{layer_name}.{key}".lstrip(".")
                message = f"`{name}` {problem}"
                return Fault("lost_state", made.place, message, "Create it in __init__.", name)
    message = f"On the same chunks, {difference}."
    if not trial.tracer.listed_parameters and (branch := _branch_of_replicas(trial, gpus)):
        message = (
            f"A replica takes a different branch here than the original module, so {difference}."
        )
        fix = "Change the condition: on a replica, weights are plain tensors and not nn.Parameters."
        return Fault("replica", branch, message, fix)
    fix = "Avoid parameters(), which is empty on a replica, and state that replicas share."
    place = trial.tracer.listed_parameters or return_line(trial.module)
    return Fault("replica", place, message, fix)


def _branch_of_replicas(trial: Trial, gpus: int) -> Place | None:
    """The line after which a replica and the original module run different code."""
    start = Snapshot(trial.module)
    paths: list[list[Place]] = []
    for module in (trial.module, torch.nn.parallel.replicate(trial.module, [0])[0]):
        chunk = trial.batch(0).split(gpus, 0)[0]
        paths.append([])
        module.train()
        seed(0)
        with on_each_line(paths[-1].append):
            trial.forward(chunk, module)
        start.restore()
    return last_shared_line(*paths) if paths[0] != paths[1] else None


def _lost_without_effect(
    trial: Trial, expected: list[Step], found: list[Step], gpus: int
) -> Iterator[Fault]:
    """Reports lost state that changed no output.

    A cache is allowed, and a value that is only stored for logging gets a warning.
    """
    lost = _lost(expected, found)
    accumulating = _accumulating(trial, expected[2].state, gpus) if lost else []
    varying = expected[2].state.differences(expected[1].state.values)
    for slot in lost:
        saved = slot.is_buffer and slot.key not in slot.layer._non_persistent_buffers_set
        if slot.name in accumulating or slot.name in varying:
            severity = "error" if slot.name in accumulating or saved else "warning"
            problem = "is set on replicas, so the original module never gets it."
            yield trial.fault_in(slot, "lost_state", problem, IN_PLACE, severity)


def _kept_from_first_replica(trial: Trial, step: Step, gpus: int) -> Iterator[Fault]:
    """Reports a buffer that only the first replica updates, if it affects later steps."""
    step.state.restore()
    trial.module.train()
    others = {
        name: step.last_chunk[name]
        for name in step.state.differences(step.last_chunk)
        if step.state.slots[name].is_buffer and isinstance(step.last_chunk.get(name), Tensor)
        if getattr(step.state.values[name], "shape", None) == step.last_chunk[name].shape
    }
    if name := trial.first_that_changes_output(others, trial.batch(2).split(gpus, 0)[0]):
        problem = "keeps only the first replica's update, and affects later training steps."
        fix = "Use DDP and all_reduce the update, or take and return the state as an argument."
        yield trial.fault_in(step.state.slots[name], "unsynced_buffer", problem, fix)
