"""The DDP setting: two ranks, each in its own process and with its own data.

The ranks first run without the DDP wrapper and compare their results, because under DDP most faults
end in a hang, an abort or an error that names no line.
"""

import contextlib
import datetime
import itertools
import os
import pickle
import socket
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...errors import DeviceError
from ...places import Place, stack
from ...simulator.placement import unsimulated
from ..diagnosis.explain import explain
from ..inspection.state import Snapshot, cpu_copy, same
from ..inspection.tracing import last_assignment, last_change, last_shared_line, on_each_line
from ..report import Fault
from ..trial import STEPS, Batch, Skip, Trial, backward, seed


class PeerStopped(Exception):
    """The other rank has failed, and reports its own error."""


class Pass(NamedTuple):
    """One rank's forward and backward."""

    lines: list[Place]
    unused: list[str]


def under_ddp(
    trial: Trial, rank: int, rendezvous: str, seconds: float, find_unused: bool
) -> Iterator[Fault]:
    torch.cuda.set_device(rank)
    halves, trained_alone = _try_alone(trial, rank)
    if sys.platform != "win32":  # there, gloo knows the interfaces by other names than Python
        loopback = (name for _, name in socket.if_nameindex() if name.startswith("lo"))
        os.environ["GLOO_SOCKET_IFNAME"] = next(loopback, "lo")
    store = dist.FileStore(rendezvous, 2)
    store.set(f"ready {rank}", "")
    store.wait(["ready 0", "ready 1"], datetime.timedelta(seconds=seconds))
    # A collective that one rank never joins should fail well before the run's own time limit.
    timeout = datetime.timedelta(seconds=max(2, seconds / 6))
    dist.init_process_group("nccl", store=store, rank=rank, world_size=2, timeout=timeout)
    # The first collective connects the ranks, and waits without that limit.
    dist.all_reduce(torch.zeros(1, device=f"cuda:{rank}"))
    # The checker's messages have their own group, so that they cannot pair with the module's.
    group = dist.new_group(backend="gloo", timeout=datetime.timedelta(seconds=seconds))
    ranks = Ranks(trial, rank, halves, group, find_unused)
    try:
        if fault := ranks.without_wrapper(trained_alone) or ranks.with_wrapper():
            yield fault
    except PeerStopped:
        return
    except RuntimeError as error:
        fault = explain(trial, error)
        if fault.exception and "gloo" in str(error).lower():
            fault.message = (
                "This rank waits here for another rank, which never makes the same call."
            )
            fault.fix = "Make every rank call the same collectives."
            fault.kind, fault.exception = "collective", None
        yield fault


def _try_alone(trial: Trial, rank: int) -> tuple[bool, set[str]]:
    """Runs without a process group.

    Returns whether the module accepts half a batch, and the parameters that get a gradient.
    """
    module = trial.build(f"cuda:{rank}")
    try:
        with trial.begin(0):
            halves = trial.batch(0).split(2, rank) if trial.batch(0).rows > 1 else []
            for half in halves:
                backward(trial.forward(half))
    except Exception as error:  # the main run reports it, unless the batch size caused it
        return isinstance(error, DeviceError), set()
    return bool(halves), {name for name, p in module.named_parameters() if p.grad is not None}


class Ranks:
    def __init__(
        self, trial: Trial, rank: int, halves: bool, group: Any, find_unused: bool
    ) -> None:
        self.find_unused = find_unused
        self.trial, self.rank, self.halves, self.group = trial, rank, halves, group
        self.module = trial.build(f"cuda:{rank}")
        self.ignored = getattr(self.module, "_ddp_params_and_buffers_to_ignore", ())
        self.trained = {n: p for n, p in self.module.named_parameters() if p.requires_grad}

    def batch(self, step: int) -> Batch:
        if self.halves:
            batch = self.trial.batch(step).split(2, self.rank)[self.rank]
        else:
            batch = self.trial.batch(2 * step + self.rank)
        seed(2 * step + self.rank)
        return batch

    def exchange(self, value: Any) -> list[Any]:
        """All-gathers a Python value from both ranks."""
        values, pickled = [b"", b""], pickle.dumps(value)  # the simulation pickles missing values
        try:
            with unsimulated():
                dist.all_gather_object(values, pickled, group=self.group)
        except RuntimeError as error:
            raise PeerStopped from error
        return list(map(pickle.loads, values))

    def without_wrapper(self, trained_alone: set[str]) -> Fault | None:
        start = Snapshot(self.module)
        passes: list[Pass] = []
        for step in range(STEPS.count(True)):
            lines: list[Place] = []
            with self.trial.begin(step), self._accumulations() as repeated:
                batch = self.batch(step)
                with on_each_line(lines.append):
                    output = self.trial.forward(batch)
                backward(output)
            unused = [name for name, parameter in self.trained.items() if parameter.grad is None]
            passes += self.exchange(Pass(lines, unused))
            if fault := next(filter(None, self.exchange(next(iter(repeated), None))), None):
                return fault
            if fault := self._sparse_gradient() or self._diverged_buffers(step):
                return fault
        start.restore()
        lost_gradient = trained_alone.intersection(*(each.unused for each in passes))
        if lost_gradient and (place := self.trial.tracer.collective):
            message = f"No gradient passes back through this collective to `{min(lost_gradient)}`."
            fix = "Use the differentiable form from torch.distributed.nn.functional."
            return Fault("collective", place, message, fix, min(lost_gradient))
        if all(len(each.unused) == len(self.trained) for each in passes):
            raise Skip("no parameter gets a gradient")
        # Without unused parameters, the option would only break reentrant checkpoints.
        self.find_unused &= any(each.unused for each in passes)
        return None if self.find_unused else self._unused(passes)

    def with_wrapper(self) -> Fault | None:
        for name, tensor in (*self.module.named_parameters(), *self.module.named_buffers()):
            if name not in self.ignored and (fault := self._cannot_broadcast(name, tensor)):
                return fault
        wrapper = nn.parallel.DistributedDataParallel(
            self.module, device_ids=[self.rank], find_unused_parameters=self.find_unused
        )
        for step in range(len(STEPS)):
            with self.trial.begin(step):
                backward(self.trial.forward(self.batch(step), wrapper))
            parameters = dict(self.module.named_parameters())
            ours = {name: (cpu_copy(p), cpu_copy(p.grad)) for name, p in parameters.items()}
            first, second = self.exchange(ours)
            for name in first:
                if not all(map(same, first[name], second.get(name, (None, None)))):
                    message = f"The ranks end up with different values or gradients for `{name}`."
                    fix = "Create parameters in __init__, and broadcast any that forward sets."
                    slot = Snapshot(self.module).slots.get(name)
                    place = (slot and last_change(slot)) or self._assignment_line(name)
                    return Fault("diverged", place, message, fix, name)
        return None

    def _cannot_broadcast(self, name: str, tensor: Tensor) -> Fault | None:
        if tensor.layout != torch.strided:
            message = f"`{name}` is sparse, and DDP takes only dense parameters and buffers."
            fix = "Register it dense with a mask, or register its indices and values separately."
        elif any(n > 1 and not step for step, n in zip(tensor.stride(), tensor.shape, strict=True)):
            message = f"DDP cannot broadcast into `{name}`, which is an expanded view."
            fix = "Register a .contiguous() tensor."
        else:
            return None
        return Fault("broadcast", self._assignment_line(name), message, fix, name)

    @contextlib.contextmanager
    def _accumulations(self) -> Iterator[list[Fault]]:
        """Yields a fault for each parameter that gets a gradient twice in one backward pass."""
        counts: Counter[str] = Counter()
        nested: dict[str, Place] = {}
        faults: list[Fault] = []

        def counter(name: str) -> Callable[[Tensor], None]:
            def count(parameter: Tensor) -> None:
                counts[name] += 1
                for frame, _ in stack():  # a custom backward that started a backward of its own
                    if place := getattr(frame.f_locals.get("ctx"), "made_at", None):
                        nested[name] = place
                if counts[name] == 2:
                    message = (
                        f"`{name}` gets a gradient twice in one backward pass, which DDP rejects."
                    )
                    fix = "Run one backward per step: for a checkpoint, pass use_reentrant=False."
                    place = nested.get(name, self.trial.place)
                    faults.append(Fault("gradient_twice", place, message, fix, name))

            return count

        with contextlib.ExitStack() as hooks:
            for name, parameter in self.trained.items():
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(counter(name)))
            yield faults

    def _sparse_gradient(self) -> Fault | None:
        dense = {n: p for n, p in self.trained.items() if p.layout == torch.strided}
        names = [name for name, p in dense.items() if getattr(p.grad, "is_sparse", False)]
        for name in itertools.chain(*self.exchange([n for n in names if n not in self.ignored])):
            message = f"`{name}` gets a sparse gradient, which NCCL cannot all-reduce."
            fix = "Pass sparse=False, or give DDP a gloo process group."
            return Fault("collective", self._assignment_line(name), message, fix, name)
        return None

    def _diverged_buffers(self, step: int) -> Fault | None:
        """Reports a buffer that differs between the ranks in a way that matters.

        Before each forward pass, DDP overwrites every rank's buffers with rank 0's.
        """
        state = Snapshot(self.module)
        names = [n for n, slot in state.slots.items() if slot.is_buffer and n not in self.ignored]
        theirs = self.exchange({name: state.values[name] for name in names})[1 - self.rank]
        differing = [name for name in state.differences(theirs) if name in names]
        for name in differing if self.trained else ():
            shapes = [getattr(v, "shape", None) for v in (state.values[name], theirs.get(name))]
            if shapes[0] != shapes[1]:
                problem = "gets a different shape on each rank, so DDP cannot copy it."
                fix = "Give the buffer a fixed size, or keep the cache in a plain attribute."
                return self.trial.fault_in(state.slots[name], "broadcast", problem, fix)
        others = {name: theirs[name] for name in differing if isinstance(theirs.get(name), Tensor)}
        found = self.exchange(self.trial.first_that_changes_output(others, self.batch(step + 1)))
        if name := found[0] or found[1]:
            problem = (
                "depends on each rank's own data and affects later training steps, "
                "but DDP overwrites it with rank 0's."
            )
            fix = "All-reduce the update, or take and return the state as an argument."
            return self.trial.fault_in(state.slots[name], "unsynced_buffer", problem, fix)
        self.trial.agreed = {name for name in names if name not in differing}
        return None

    def _unused(self, passes: list[Pass]) -> Fault | None:
        without = next((each for each in passes if each.unused), None)
        if without is None:
            return None
        name = without.unused[0]
        problem = "so DDP fails or hangs unless it is given find_unused_parameters=True."
        using = next((each for each in passes if name not in each.unused), None)
        if using is None:
            fix = "Remove it, or freeze it with requires_grad_(False)."
            place = self._assignment_line(name, without.unused)
            message = f"`{name}` never gets a gradient, {problem}"
            return Fault("unused_parameter", place, message, fix, name)
        message = f"Because of this branch, `{name}` gets a gradient only for some data, {problem}"
        fix = (
            "Use every parameter in every step. If necessary, run its layer on an empty batch, or "
            "add its output times zero."
        )
        place = last_shared_line(using.lines, without.lines) or self._assignment_line(name)
        return Fault("unused_parameter", place, message, fix, name)

    def _assignment_line(self, name: str, among: list[str] | None = None) -> Place:
        """The line that assigned a parameter, or a layer whose parameters are all `among`."""
        parts = name.split(".")
        for depth, key in enumerate(parts):
            prefix = ".".join(parts[: depth + 1]) + "."
            inside = {other for other in self.trained if other.startswith(prefix)}
            assignment = last_assignment(self.module.get_submodule(".".join(parts[:depth])), key)
            has_no_others = bool(inside) and inside <= set(among or [name])
            if assignment and (key == parts[-1] or has_no_others):
                return assignment.place
        return self.trial.place
