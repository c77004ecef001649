"""The module under test: builds it, makes its inputs and runs its steps."""

import random
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel.scatter_gather import scatter_kwargs
from torch.utils._pytree import tree_map, tree_map_only

from ..errors import BadInput
from ..findings import Kind
from ..places import UNKNOWN, model_lines, traceback_frames
from ..simulator.placement import unsimulated
from ..simulator.shapes.hollow import lacks_values
from ..simulator.simulation import simulations
from .inspection.source import forward_line
from .inspection.state import Slot, Snapshot, all_same, cpu_tensors_of, overwrite, tensors_of
from .inspection.tracing import BUILDING, Tracer, last_change
from .modes import Mode
from .report import Fault

# Whether each step trains. Three training steps show whether state keeps changing.
STEPS = (True, True, True, False)
EVALUATION_STEP = STEPS.index(False)


class Skip(Exception):
    """The setting does not apply to this module."""


class Batch(NamedTuple):
    args: tuple
    kwargs: dict

    @property
    def rows(self) -> int:
        """The batch size, or 0 if the tensors differ in their first dimension."""
        sizes = {len(tensor) if tensor.dim() else 0 for tensor in tensors_of(self)}
        return sizes.pop() if len(sizes) == 1 else 0

    def split(self, parts: int, gpu: int) -> list["Batch"]:
        """The chunks that DataParallel would make, all on one GPU."""
        chunks = zip(*scatter_kwargs(*self, [gpu] * parts), strict=True)
        return [Batch(*chunk).to(f"cuda:{gpu}") for chunk in chunks]

    def doubled(self) -> "Batch":
        return Batch(*tree_map_only(Tensor, lambda t: torch.cat([t, t]), tuple(self)))

    def to(self, device: str, dtype: torch.dtype | None = None) -> "Batch":
        """Copies the batch to a device.

        It always copies, since the module may change its inputs.
        """

        def convert(value: Any) -> Any:
            if isinstance(value, Mapping) and not hasattr(value, "to") and tensors_of(value):
                make: Any = type(value)  # a mapping class that tree_map does not handle
                return make(tree_map(convert, dict(value)))
            if not isinstance(value, Tensor):
                return value.to(device) if hasattr(value, "to") else value
            cast = dtype if value.is_floating_point() else None
            return value.detach().to(device, cast, copy=True).requires_grad_(value.requires_grad)

        return Batch(*tree_map(convert, tuple(self), is_leaf=lambda value: hasattr(value, "to")))


class Trial:
    def __init__(
        self,
        make_module: Callable[[], nn.Module],
        make_inputs: Callable[[], Any],
        gpus: int,
        mode: Mode,
    ) -> None:
        self.make_module, self.make_inputs = make_module, make_inputs
        self.gpus, self.mode = gpus, mode
        self.shapes_only = False  # set once the module has proved too large to compute
        self.tracer = Tracer()
        self.module = nn.Module()
        self.device: str | None = None  # None under DataParallel, where each replica has its own
        self.dtype: torch.dtype | None = None
        self.place = UNKNOWN  # the fallback line for a fault
        self.agreed: set[str] = set()  # the buffers that DDP's ranks keep equal
        self.on_build: Callable[[], object] | None = None

    def build(self, device: str) -> nn.Module:
        self.device, self.tracer.call = device, BUILDING
        seed(0)
        if self.mode.deterministic != torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(self.mode.deterministic)
        module = _call_factory(self.make_module, "the module")
        if not isinstance(module, nn.Module):
            raise BadInput(f"expected an nn.Module to check, but got {type(module).__name__}")
        self.module, self.place = module, forward_line(module)
        if self.on_build:
            self.on_build()
        module.to(device)
        if self.mode.weights:
            self.cast(self.mode.weights)
        if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
            with torch.no_grad():  # lazy modules need a dry run before any wrapper or optimizer
                self.forward(self.batch(0))
        return module

    def cast(self, dtype: torch.dtype) -> None:
        """Casts as .half() does. Module.to(dtype) would also make complex parameters real."""
        self.dtype = dtype
        self.module._apply(lambda t: t.to(dtype) if t.is_floating_point() else t)

    def batch(self, step: int) -> Batch:
        seed(1000 + step)
        made = _call_factory(self.make_inputs, "the inputs")
        if made is None:
            raise BadInput("the function that makes the inputs returned None")
        if isinstance(made, dict):
            batch = Batch((), made)
        else:
            batch = Batch(tuple(made) if type(made) in (tuple, list) else (made,), {})
        return batch.to(self.device or "cuda:0", self.dtype)

    def forward(self, batch: Batch, through: Callable | None = None) -> Any:
        self.tracer.call += 1
        with self.mode.in_forward():
            return (self.module if through is None else through)(*batch.args, **batch.kwargs)

    def begin(self, step: int) -> torch.set_grad_enabled:
        """Prepares a step, and returns the gradient mode to run it in."""
        self.module.train(STEPS[step])
        self.module.zero_grad()
        if step:
            # Stands in for an optimizer. Real updates would let rounding errors grow between runs.
            with unsimulated():
                for parameter in self.module.parameters():
                    is_dense = parameter.layout == torch.strided
                    if parameter.requires_grad and is_dense and not lacks_values(parameter):
                        parameter.mul_(0.99)
        return torch.set_grad_enabled(STEPS[step])

    def step(self, step: int) -> Any:
        with self.begin(step):
            output = self.forward(self.batch(step))
            backward(output)
        return output

    def fault_in(
        self, slot: Slot, kind: Kind, problem: str, fix: str, severity: str = "error"
    ) -> Fault:
        """A fault in the module's state, at the line that last changed it."""
        place = last_change(slot) or self.place
        return Fault(kind, place, f"`{slot.name}` {problem}", fix, slot.name, severity)

    def first_that_changes_output(self, others: dict[str, Any], batch: Batch) -> str | None:
        """The first name whose value in `others` would change the module's next output."""
        start = Snapshot(self.module)

        def output_with(names: list[str]) -> list[Tensor]:
            for name in names:
                overwrite(start.slots[name].value, others[name])
            seed(0)
            try:
                return cpu_tensors_of(self.forward(batch.to(self.device or "cuda")))
            finally:
                start.restore()

        # torch's quantisation observers are meant to follow one device's batches.
        layers = {name: type(start.slots[name].layer).__module__ for name in others}
        others = {name: others[name] for name in others if not layers[name].startswith("torch.ao")}
        if not others:
            return None
        usual = output_with([])
        if all_same(usual, output_with(list(others))) or not all_same(usual, output_with([])):
            return None  # no effect, or randomness that a seed does not control
        alone = (name for name in others if not all_same(usual, output_with([name])))
        return next(alone, next(iter(others)))


def backward(output: Any) -> None:
    """Runs backward from every output, with a loss that does not depend on how rows are split."""
    tensors = [t.to_dense() for t in tensors_of(output) if t.requires_grad]
    if tensors and torch.is_grad_enabled():
        gradients = [t.detach().nan_to_num().cos().nan_to_num() for t in tensors]
        torch.autograd.backward(tensors, gradients)


def seed(number: int) -> None:
    torch.default_generator.manual_seed(number)
    if simulations:
        torch.cuda.manual_seed_all(number)
    random.seed(number)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(number)


def _call_factory(factory: Callable[[], Any], what: str) -> Any:
    try:
        return factory()
    except TypeError as error:
        if any(model_lines(traceback_frames(error))):
            raise
        raise BadInput(f"cannot make {what} without arguments: {error}") from error
