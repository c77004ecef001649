"""Runs DataParallel, and explains what goes wrong inside a replica or in the gather."""

import contextlib
import threading
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ...blame import summary
from ...errors import DeviceError
from ...places import Place, model_lines, owner, traceback_frames
from ...simulator.placement import device_of
from ...simulator.simulation import CPU, simulations, temporarily, thread
from ..diagnosis.explain import explain
from ..diagnosis.strays import FIXES, wrong_device
from ..inspection.source import return_line
from ..inspection.state import contents, slots, tensors_of
from ..inspection.tracing import last_assignment, on_each_line, origin_of
from ..report import Fault
from ..trial import Batch, Trial, seed
from .splitting import squeezed_batch

SAME_STRUCTURE = "Return the same structure of tensors for any input."


class Failed(Exception):
    def __init__(self, fault: Fault) -> None:
        self.fault = fault


class Replicas:
    """Calls the module through nn.DataParallel. Raises `Failed` with the explanation."""

    def __init__(self, trial: Trial, gpus: int) -> None:
        self.trial, self.gpus = trial, gpus
        self.wrapper = nn.DataParallel(_Probe(self), list(range(gpus)))
        self.barrier: threading.Barrier | None = None
        self.bad_gather: Fault | None = None

    def run(self, batch: Batch, step: int) -> tuple[Any, list[Any]]:
        """Returns the gathered output, and each replica's output."""
        self.step = step
        self.outputs: dict[int, tuple[int, Any]] = {}
        self.failures: dict[int, Exception] = {}
        self.trial.device = None
        try:
            with temporarily(self.trial.tracer, "in_replica", True):
                gathered = self.trial.forward(batch, self.wrapper)
        except Exception as error:
            raise Failed(self._explain(error)) from error
        outputs = [output for _, (_, output) in sorted(self.outputs.items())]
        if len(tensors_of(gathered)) < len(tensors_of(outputs[0])):
            self.bad_gather = self._lost_in_gather(outputs[0], gathered)
            return outputs, outputs  # so that the gradients can still be compared
        return gathered, outputs

    def race(self, batch: Batch) -> Fault | None:
        """Looks for a race on shared state, by running the replicas in lockstep, line by line.

        In all other runs, the replicas run one after another.
        """
        self.barrier = threading.Barrier(len(batch.split(self.gpus, 0)), timeout=1)
        with temporarily(simulations[-1], "replicas_in_turn", False), contextlib.suppress(Failed):
            self.run(batch, 0)
        for error in self.failures.values():
            if isinstance(error, DeviceError):
                place = next(model_lines(traceback_frames(error)), self.trial.place)
                message = (
                    "Replicas run concurrently, and this uses a tensor that another one stored."
                )
                return Fault("shared_state", place, message, FIXES["shared"])
        return None

    def call(self, replica: nn.Module, args: tuple, kwargs: dict) -> Any:
        """Runs in each replica's thread."""
        seed(self.step)
        self.trial.tracer.call += 1
        try:
            lockstep = (
                on_each_line(self._wait_for_other_replicas)
                if self.barrier
                else contextlib.nullcontext()
            )
            with self.trial.mode.autocasting(), lockstep:  # DataParallel drops autocast's dtype
                output = replica(*args, **kwargs)
        except Exception as error:
            self.failures[thread.current] = error  # DataParallel passes on only its text
            raise
        finally:
            if self.barrier:
                self.barrier.abort()
        self.outputs[thread.current] = self.trial.tracer.call, output
        return output

    def _wait_for_other_replicas(self, line: Place) -> None:
        with contextlib.suppress(threading.BrokenBarrierError):
            if self.barrier:
                self.barrier.wait()

    def _explain(self, error: Exception) -> Fault:
        if not self.failures:
            return self._ungatherable(error) or explain(self.trial, error)
        gpu = min(self.failures)
        error, tracer = self.failures[gpu], self.trial.tracer
        # Undo the calls that later replicas have added to the count.
        call = tracer.call - (max(*self.failures, *self.outputs, gpu) - gpu)
        with temporarily(thread, "current", gpu), temporarily(tracer, "call", call):
            fault = explain(self.trial, error)
        after_listing = fault.exception and fault.place == tracer.listed_parameters
        if after_listing or isinstance(error, StopIteration):
            fault.kind = "replica"
            fault.message = f"A replica's parameters() is empty, so this raises {summary(error)}."
            fault.fix = "Take the device and dtype from the input, or from a named weight."
        return (fault.exception and written_to_original(self.trial)) or fault

    def _lost_in_gather(self, output: Any, gathered: Any) -> Fault:
        """Explains a container whose tensors are lost in DataParallel's gather.

        gather rebuilds a container by passing its class a generator, which a dataclass just stores.
        """
        found = dict(contents(gathered, "output"))
        tensors = (name for name, value in contents(output, "output") if isinstance(value, Tensor))
        name = next(name for name in tensors if not isinstance(found.get(name), Tensor))
        message = (
            f"DataParallel cannot rebuild this {type(output).__name__}. Nothing raises, but "
            f"`{name}` arrives as a {type(found.get(name)).__name__} and not as a tensor."
        )
        fix = (
            "Return a tuple or a plain dict. If you cannot edit this module, wrap it in one that "
            "does."
        )
        place = return_line(self.trial.module)
        # A library's network only warns: it usually sits in a module that unpacks its output.
        severity = "error" if owner(place.file) == "user" else "warning"
        return Fault("gather", place, message, fix, severity=severity)

    def _ungatherable(self, error: Exception) -> Fault | None:
        """Explains why DataParallel cannot gather the replicas' outputs."""
        if not self.outputs:
            return None
        trial, returned = self.trial, return_line(self.trial.module)
        call, first = self.outputs[0]
        values = dict(contents(first, "output"))
        others = [dict(contents(output, "output")) for _, output in self.outputs.values()]
        for name, value in (pair for other in others for pair in other.items()):
            if any(name not in other for other in others):
                made = (line for tensor in tensors_of(value) for line in origin_of(tensor).lines)
                message = f"Only some replicas return `{name}`, so DataParallel cannot gather it."
                return Fault("gather", next(made, returned), message, SAME_STRUCTURE)
        for name, value in values.items():
            if not isinstance(value, Tensor | Mapping | list | tuple | str | None):
                message = f"DataParallel cannot gather `{name}`, a {type(value).__name__}."
                fix = "Return tensors, or tuples or dicts of tensors."
                return Fault("gather", returned, message, fix)
            if not isinstance(value, Tensor):
                continue
            if device_of(value) == CPU:
                with temporarily(trial.tracer, "call", call), temporarily(trial, "place", returned):
                    return wrong_device(trial, value, "the GPUs, by DataParallel's gather,", [])
            shapes = {tuple(getattr(other[name], "shape", ())) for other in others}
            if len(set(map(len, shapes))) > 1 and (fault := squeezed_batch(trial)):
                return fault
            if len({shape[1:] for shape in shapes}) > 1:
                message = f"`{name}` cannot be gathered: replicas give it shapes {sorted(shapes)}."
                fix = "Pad it to a size that does not depend on the replica's own rows."
                return Fault("gather", (*origin_of(value).lines, returned)[0], message, fix)
        message = f"DataParallel cannot gather the replicas' outputs. {summary(error)}"
        return Fault("gather", returned, message, SAME_STRUCTURE)


class _Probe(nn.Module):
    def __init__(self, replicas: Replicas) -> None:
        super().__init__()
        self.replicas, self.module = replicas, replicas.trial.module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.replicas.call(self.module, args, kwargs)


def written_to_original(trial: Trial) -> Fault | None:
    """A fault if a replica set an attribute on the original module, through a hook or closure."""
    for slot in slots(trial.module):
        assignment = last_assignment(slot.layer, slot.key)
        if assignment and assignment.on_original and not assignment.by_torch:
            message = (
                f"A hook or closure sets `{slot.name}` on the original module, "
                "so each replica reads an empty or outdated copy."
            )
            return Fault("shared_state", assignment.place, message, FIXES["shared"], slot.name)
    return None
