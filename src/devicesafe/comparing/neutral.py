"""Takes out what makes two correct runs differ: dropout, other noise, and BatchNorm's batch."""

import contextlib
import os
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..blame import pass_on
from ..detectors.fingerprints import digest, is_plain
from ..simulator.events import OpRan
from ..simulator.placement import unsimulated
from ..simulator.simulation import CPU
from ..watching.forked import ProcessStarts
from ..watching.hooks import around

DRAWS = {"rand", "rand_like", "randn", "randn_like", "uniform", "exponential", "bernoulli"}
DRAWS |= {"randint", "randint_like", "multinomial", "normal"}


class Noise:
    """Gives every random draw of a step one value, so a sample gets the same in any batch."""

    def __init__(self) -> None:
        self.rows = 0  # of the latest batch. Before one, a draw may be the data or the weights
        self.is_loading = False
        self.on_start(ProcessStarts())

    def on_start(self, event: ProcessStarts) -> None:
        """Gives a script that sets no seed the same first weights in both runs."""
        seed = int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or 0)
        torch.manual_seed(seed)
        seed_python(seed)

    def on_op(self, event: OpRan) -> None:
        if not event.is_random or self.is_loading or not event.outputs:
            return
        name, drawn = event.name.removesuffix("_"), event.outputs[0]
        if not is_plain(drawn) or isinstance(drawn, torch.nn.Parameter):
            return
        is_per_sample = not drawn.dim() or len(drawn) in (1, self.rows) or event.device != CPU
        with unsimulated():
            if name == "native_dropout":
                self._keep_all(event)
            elif event.name == "bernoulli_" and event.device != CPU:  # the other dropouts
                drawn.fill_(1)
            elif not (self.rows and is_per_sample):
                return
            elif name == "randperm":
                drawn.copy_(drawn.sort().values)
            elif name in DRAWS:
                drawn.copy_(torch.as_tensor(_constant(name, event.call), device="cpu"))

    @around("torch.nn.functional:scaled_dot_product_attention")
    def attend(self, original: Callable, /, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) > 4:
            return original(*args[:4], 0.0, *args[5:], **kwargs)
        return original(*args, **kwargs | {"dropout_p": 0.0})

    def _keep_all(self, event: OpRan) -> None:
        output, mask = event.outputs
        share = 1 - event.call.argument("p")
        if share and event.call.argument("train") is not False:
            output.copy_(event.inputs[0] / share)  # as its backward formula expects
            mask.fill_(True)


def _constant(name: str, call: Any) -> Any:
    if name == "uniform":
        low, high = call.argument("from") or 0.0, call.argument("to")
        return (low + (1.0 if high is None else high)) / 2
    if name.startswith("randint"):
        return ((call.argument("low") or 0) + call.argument("high") - 1) // 2
    if name == "normal":
        mean, std = call.argument("mean"), call.argument("std")
        return (0.0 if mean is None else mean) + (1.0 if std is None else std) / 2
    if name == "multinomial":
        count = 1 if call.argument("replacement") else call.argument("num_samples")
        return call.inputs[0].topk(count).indices
    return 1.0 if name == "bernoulli" else 0.5


class PerSampleNorm:
    """Puts GroupNorm in BatchNorm's place, which keeps its weights and the activations' scale."""

    @around("torch.nn.functional:batch_norm")
    def batch_norm(
        self,
        original: Callable,
        input: Tensor,
        running_mean: Any,
        running_var: Any,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        return pass_on(_normalise, input, weight, bias)

    @around("torch.nn:SyncBatchNorm.forward")
    def sync_batch_norm(self, original: Callable, layer: Any, input: Tensor) -> Tensor:
        return pass_on(_normalise, input, layer.weight, layer.bias)


def _normalise(input: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    weight, bias = (each if each is None else each.float() for each in (weight, bias))
    return torch.group_norm(input.float(), 1, weight, bias, 1e-2).to(input.dtype)


def seed_python(seed: int) -> None:
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)


def python_states() -> Callable[[], None]:
    """Returns a function that restores Python's and NumPy's generators to what they are now."""
    numpy = sys.modules.get("numpy")
    states = random.getstate(), numpy and numpy.random.get_state()

    def restore() -> None:
        random.setstate(states[0])
        if numpy:
            numpy.random.set_state(states[1])

    return restore


@contextlib.contextmanager
def seeded_by(indices: object) -> Iterator[None]:
    """Augments a batch alike in both runs, and leaves the generators as they were."""
    seed, restore = digest(repr(indices).encode()) % 2**32, python_states()
    with unsimulated():
        state = torch.default_generator.get_state()
    torch.default_generator.manual_seed(seed)
    seed_python(seed)
    try:
        yield
    finally:
        restore()
        torch.default_generator.set_state(state)
