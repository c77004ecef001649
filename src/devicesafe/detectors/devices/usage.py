"""Notes what each tensor on a GPU is for, and how many bytes a step communicates."""

import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...simulator.accounts import Purpose
from ...simulator.events import CollectiveStarts, OpRan
from ...simulator.placement import storage_notes, tensors_in
from ...watching.hooks import around
from ...watching.link import link
from ...watching.ranks import Finishing
from ...watching.run import Judge, Process
from ..hangs.collectives import public_name
from ..training import ModelCalled, OptimizerSteps, ParametersAdded


class PurposeProbe:
    """Corrects the simulator's guesses, which counts for the peak as well."""

    def __init__(self) -> None:
        self.optimizers: weakref.WeakSet = weakref.WeakSet()
        self.modules: weakref.WeakSet = weakref.WeakSet()
        self.peak = 0

    def on_op(self, event: OpRan) -> None:
        _note((t for t in event.inputs if isinstance(t, nn.Parameter)), "weights")
        if event.name in ("detach", "copy_", "clone"):  # which is how a gradient reaches `.grad`
            node = torch._C._current_autograd_node()
            if node is not None and hasattr(node, "variable"):
                _note(event.outputs, "gradients")

    def on_optimizer(self, event: ParametersAdded) -> None:
        self.optimizers.add(event.optimizer)

    def on_call(self, event: ModelCalled) -> None:
        if type(event.module).__hash__ is object.__hash__:
            self.modules.add(event.module)

    def on_step(self, event: OptimizerSteps) -> None:
        if (peak := sum(account.highest for _, account in link.accounts)) > self.peak:
            self.peak = peak
            self.on_finish(Finishing())
            link.send(link.status())  # at once, since a killed process cannot report it later

    def on_finish(self, event: Finishing) -> None:
        weights = [p for each in self.optimizers for g in each.param_groups for p in g["params"]]
        for module in self.modules:
            weights += (*nn.Module.parameters(module), *nn.Module.buffers(module))
        with torch._C.DisableTorchFunction():
            for optimizer in self.optimizers:
                states = (state for state in optimizer.state.values() if isinstance(state, dict))
                _note(tensors_in(list(state.values()) for state in states), "optimizer_state")
            _note(weights, "weights")
            _note(tensors_in(weight.grad for weight in weights if weight.is_leaf), "gradients")


def _note(tensors: Iterable[Tensor], purpose: Purpose) -> None:
    for tensor in tensors:
        if not nn.parameter.is_lazy(tensor):
            allocation = storage_notes(tensor).get("_allocation")
            if allocation and allocation.size:
                allocation.block.purpose = purpose


class Traffic(NamedTuple):
    """A usual step's bytes, by collective."""

    sizes: dict[str, int]


class TrafficProbe:
    """Counts each collective's whole tensor, as NCCL's benchmarks do, whatever carries it."""

    def __init__(self) -> None:
        self.current: Counter[str] | None = None
        self.steps: deque[Counter[str]] = deque(maxlen=64)
        self.first: Counter[str] = Counter()  # which also sets things up
        self.count = 0
        self.is_usual = True  # there has been no evaluation or checkpoint since the last step
        self.optimizer: Callable[[], object] = lambda: None  # the first to step counts the steps

    def on_call(self, event: ModelCalled) -> None:
        self.current = Counter() if self.current is None else self.current

    @around("torch.nn:Module.state_dict", "torch.nn:Module.eval")
    def interrupt(self, original: Callable, /, *args: Any, **kwargs: Any) -> Any:
        self.is_usual = False
        return original(*args, **kwargs)

    def on_collective(self, event: CollectiveStarts) -> None:
        name = public_name(event.call)
        if self.current is not None and event.group.size() > 1 and "barrier" not in name:
            sides = (sum(t.nbytes for t in tensors_in((side,))) for side in event.call.args[:2])
            self.current[name] += max(sides)

    def on_step(self, event: OptimizerSteps) -> None:
        if self.current is not None and self.optimizer() in (None, event.optimizer):
            if self.count == 0:
                self.first = self.current
            elif self.is_usual:
                self.steps.append(self.current)
            self.is_usual = True
            self.current, self.optimizer = Counter(), weakref.ref(event.optimizer)
            self.count += 1
            if self.count <= 2:
                self.on_finish(Finishing())

    def on_finish(self, event: Finishing) -> None:
        if self.count and link.rank is not None:
            steps = sorted(self.steps or [self.first], key=Counter.total)
            link.send(Traffic(dict(steps[(len(steps) - 1) // 2].most_common())))


class TrafficJudge(Judge):
    def on_traffic(self, event: Traffic, sender: Process) -> None:
        self.run.report.usage.traffic[sender.rank] = event.sizes
