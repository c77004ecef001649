"""Traces a tensor on the wrong device back to the line that put it there."""

import os
import re

from torch import Tensor, nn
from torch.optim import Optimizer

from ...blame import shortened
from ...errors import DeviceError, OutOfMemory
from ...findings import REGISTER_A_BUFFER, RULE_FIXES, Finding, kind_of_rule
from ...places import Place, traceback_frames, user_line, user_lines
from ...simulator.collectives.nccl import DuplicateGpu
from ...simulator.events import DeviceChosen, OpRan
from ...simulator.placement import TAG, device_of, storage_notes, storage_of, tensors_in
from ...simulator.simulation import CPU, device_name, simulations, thread
from ...watching.link import link
from ...watching.report import error

OWN_GPU = (
    "Call torch.cuda.set_device(local_rank) first, with each rank's own LOCAL_RANK, and do not "
    "hard-code a GPU's index."
)
FIXES = {
    "tensor": "Create it on the device of the tensors that it is used with, or move it there.",
    "parameter": "Move its module with .to(device). Keep layers in an nn.ModuleList, not a list.",
    "attribute": REGISTER_A_BUFFER,
    "state": "Move the model to its GPU before you make the optimizer and load its state.",
    "collective": "Create it on this rank's GPU, or use a gloo group for CPU tensors.",
    "fork": "Keep datasets and collate functions on the CPU, and move each batch in the training "
    "loop. Start other processes with the spawn method.",
    "memory": "Use smaller batches with gradient accumulation, mixed precision or checkpointing, "
    "evaluate under torch.no_grad(), and free tensors that you no longer need.",
}


class OriginProbe:
    """Records on each storage the line that chose its device. An op's results inherit that line."""

    def on_op(self, event: OpRan) -> None:
        if event.device != CPU and len(link.accounts) < 2:
            return  # a tensor on the process's only GPU cannot be a stray: most ops end here
        for memory in map(storage_notes, event.outputs):
            if "_chosen_at" not in memory:
                memory["_chosen_at"] = _inherited(event, memory.get(TAG, CPU)) or user_line()

    def on_device_chosen(self, event: DeviceChosen) -> None:
        storage_notes(event.tensor)["_chosen_at"] = user_line()


def _inherited(event: OpRan, device: int) -> Place | None:
    for tensor in event.inputs:
        memory = storage_notes(tensor)
        if memory.get(TAG, CPU) == device and (device != CPU or tensor.dim()):
            return chosen_at(tensor)
    return None


def chosen_at(tensor: Tensor) -> Place | None:
    memory = storage_notes(tensor)
    return memory.get("_chosen_at") or getattr(memory.get("_allocation"), "place", None)


def explain_device_error(exception: DeviceError) -> Finding:
    used = user_lines(traceback_frames(exception))[0]
    tensors = list(tensors_in(exception.operands))
    message = shortened(str(exception)).rstrip(". ") + "."
    if isinstance(exception, OutOfMemory):
        place, message = exception.place or used, str(exception).replace("\n", f" At {used}. ", 1)
        return error("out_of_memory", place, message, FIXES["memory"])
    if isinstance(exception, DuplicateGpu):
        place = chosen_at(tensors[0]) or used
        return error("shared_gpu", place, message + _also(place, used), OWN_GPU)
    if exception.rule == "fork":
        return error("forked_cuda", used, message, FIXES["fork"])
    if exception.rule == "mix" and tensors:
        return _stray(exception, tensors, used)
    kind = kind_of_rule(exception.rule)
    if ordinal := re.search(r"invalid device ordinal (\d+)", message):
        return _no_such_gpu(int(ordinal[1]), used)
    return error(kind, exception.place or used, message, RULE_FIXES[kind])


def _no_such_gpu(index: int, place: Place) -> Finding:
    count, rank = len(simulations[-1].visible(fix=False)), os.environ.get("RANK", link.rank)
    message = f"CUDA error: invalid device ordinal {index}. This process sees {count} GPU(s)."
    if str(index) == str(rank) and os.environ.get("LOCAL_RANK", str(index)) != str(index):
        message += f" {index} is its global rank, but each node numbers its own GPUs from 0."
    return error("other", place, message, OWN_GPU)


def _stray(exception: DeviceError, tensors: list[Tensor], used: Place) -> Finding:
    gpus = [device_of(tensor) for tensor in tensors if device_of(tensor) != CPU]
    own = [int(os.environ.get("LOCAL_RANK", thread.current)), thread.current]
    expected = next((gpu for gpu in (*own, *gpus) if gpu in gpus), None)
    others = [tensor for tensor in tensors if device_of(tensor) != expected] or tensors
    stray = min(others, key=lambda tensor: (device_of(tensor) != CPU, not tensor.dim()))
    place = chosen_at(stray) or used
    name, cause = _held_as(stray, exception)
    subject = name or ("The tensor made here" if place != used else "A tensor")
    user = f"is used on {device_name(expected)}" if expected is not None else "goes to NCCL"
    where_used = f" at {used}" if place != used else ""
    message = f"{subject} is on {device_name(device_of(stray))}, but {user}{where_used}."
    fix = FIXES[cause if gpus else "collective"]
    if device_of(stray) != CPU and cause == "tensor" and "LOCAL_RANK" in os.environ:
        fix = OWN_GPU
    return error("device_mix", place, message, fix)


def _held_as(stray: Tensor, exception: DeviceError) -> tuple[str | None, str]:
    """The name under which the running code holds the tensor, and its key in FIXES."""
    for frame, _ in traceback_frames(exception):
        running = frame.f_locals.get("self")
        if isinstance(running, Optimizer):
            return "The optimizer's state", "state"
        if isinstance(running, nn.Module):
            registered = running._parameters | running._buffers
            for key, value in (*registered.items(), *vars(running).items()):
                if isinstance(value, Tensor) and storage_of(value) is storage_of(stray):
                    cause = "parameter" if key in registered else "attribute"
                    return f"`{type(running).__name__}.{key}`", cause
    return None, "tensor"


def _also(place: Place, used: Place) -> str:
    return "" if place == used else f" The collective is at {used}."
