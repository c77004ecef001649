"""Runs an objective on a few samples, whole and in micro-batches, to see what the split changes."""

import contextlib
import copy
import functools
import io
import math
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from unittest.mock import patch

import numpy as np
import torch
from lightning.pytorch.plugins import DoublePrecision, Precision
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import default_collate

from ..config import Config
from ..training.devices.group import Group
from ..training.devices.layout import Layout
from ..training.loading.batches import Batch, MicroBatch
from ..training.loading.samples import Samples
from ..training.randomness.generators import find_generators
from ..training.randomness.seeding import seed_all
from ..training.step.buffers import scratch_state
from ..training.step.calling import Output, weigh
from ..training.step.objective import Objective
from ..training.step.whole_batch import (
    WholeBatchError,
    has_rows,
    is_plain_list,
)
from ..training.strategies.parallelism import Parallelism
from ..training.strategies.runner import Runner

T = TypeVar("T")
PROBED_SAMPLES = 8
PROBED_BATCHES = 4  # for loss modules alone, since only some samples may have ignored labels
RANDOM_OPS = {"rand", "rand_like", "randn", "randn_like", "randint", "randint_like", "uniform_"}
RANDOM_OPS |= {"normal_", "bernoulli", "bernoulli_", "multinomial", "random_", "exponential_"}


def device_and_seconds(config: Config, layout: Layout) -> tuple[torch.device, float]:
    """Where a run's probes go, and for how long.

    A network that needs fsdp may not fit one GPU. The CPU is slow, and the other ranks are waiting.
    """
    if layout.strategy == "fsdp" and layout.accelerator == "cuda":
        return torch.device("cpu"), config.trainer.timeout / 5
    return layout.device, math.inf


@contextlib.contextmanager
def without_prints_or_breakpoints() -> Iterator[None]:
    """Suppresses prints and breakpoints, which are meant for the run that follows."""
    with (
        contextlib.redirect_stdout(io.StringIO()),
        patch("sys.breakpointhook"),
        patch("pdb.Pdb.set_trace"),
    ):
        yield


def inconclusive_on_error(test: Callable[..., T]) -> Callable[..., T | None]:
    """Makes a test, whose first argument is the probe, return None if it raises.

    A real bug shows again in the first step. Other errors come from the probe's unusual batch
    sizes.
    """

    @functools.wraps(test)
    def guarded(probe: "Probe", *args: Any) -> T | None:
        try:
            with warnings.catch_warnings(action="ignore"):
                return test(probe, *args)
        except WholeBatchError:
            raise  # training might not notice, if a size happens to equal a micro-batch's
        except Exception as error:
            probe.ran_out |= isinstance(error, torch.OutOfMemoryError | MemoryError | TimeoutError)
            return None

    return guarded


class Probe:
    """It modifies the objective, so pass a copy. A part is a range of the probed samples."""

    def __init__(
        self,
        config: Config,
        objective: Objective,
        samples: Samples,
        device: torch.device,
        seconds: float = math.inf,
        size: int = PROBED_SAMPLES,
    ) -> None:
        self.objective, self.samples, self.device = objective, samples, device
        # Never 16 bits, whose rounding would hide a small difference.
        self.precision = DoublePrecision() if "64" in config.trainer.precision else Precision()
        self.tolerance = 1e-4 if device.type == "cuda" else 2e-5
        self.seed, self.size = (config.seed, 0), min(config.batch_size, size)
        self.order = samples.examples(PROBED_BATCHES * PROBED_SAMPLES, config.seed)
        self.generators = find_generators(objective)
        self.noise: Callable[[], Any] = contextlib.nullcontext
        self.deadline = time.monotonic() + seconds
        self.ran_out = False  # of memory or of time
        self.use_batch(0)
        self._perturb_weights()

    def use_batch(self, number: int) -> None:
        self.use_samples(self.order[number * self.size :][: self.size])

    def use_samples(self, indices: list[int]) -> None:
        self.indices, self.whole = indices, range(len(indices))
        self.singles = [self.whole[position : position + 1] for position in self.whole]
        self.halves = [self.whole[0::2], self.whole[1::2]]
        for cached in ("_probed_samples", "_collate_is_random"):
            vars(self).pop(cached, None)

    def run(
        self, phase: str, parts: list[range], seed: int = 0, keep: bool = False
    ) -> list[Output]:
        """Calls the objective on each part as a step would. `keep` keeps the last one's state."""
        passes = [[part] for part in self.micro_batches(parts, seed)]
        batch, outputs = Batch(passes, sum(map(len, parts)), self.seed), []
        one_device = Parallelism(self.objective, Group())
        with (
            contextlib.closing(
                Runner(one_device, self.precision, self.device, self.generators)
            ) as runner,
            register_module_forward_pre_hook(self._stop_at_deadline),
            self.noise(),
        ):
            whole_batch = runner.gather_whole_batch(batch, phase)
            for one_pass in passes:
                with scratch_state(self.objective, enabled=not (keep and one_pass is passes[-1])):
                    outputs += runner.evaluate(one_pass, phase, whole_batch)
        return outputs

    def micro_batches(self, parts: list[range], seed: int = 0) -> list[MicroBatch]:
        micro_batches = []
        for positions in parts:
            if self._collate_is_random:  # mixup, say, would pair other samples in each part
                batch = rows_of(self._collate(self.whole, 0), positions, len(self.whole))
            else:
                batch = self._collate(positions, seed)
            input, target = move_data_to_device(self.precision.convert_input(batch), self.device)
            micro_batches.append(
                MicroBatch(positions, (*self.seed, seed), input=input, target=target)
            )
        weigh(self.objective, micro_batches, sum(map(len, parts)), Group())
        return micro_batches

    def losses(self, seed: int = 0) -> list[float]:
        """Each phase's loss on all the probed samples."""
        return [
            float(self.run(phase, [self.whole], seed)[0].loss) for phase in self.objective.phases()
        ]

    def differ(self, one: float, other: float, scale: float = 0) -> bool:
        """`scale` is the size of the numbers that they were added up from, which may cancel."""
        close = math.isclose(
            one, other, rel_tol=self.tolerance, abs_tol=self.tolerance * scale + 1e-9
        )
        return math.isfinite(one) and not close

    def is_noisy(self) -> bool:
        """Whether the loss depends on the seed, as with dropout."""
        first, second = self.losses(0), self.losses(1)
        return any(map(self.differ, first, second))

    @inconclusive_on_error
    def isolate_samples(self) -> bool:
        """Takes out noise and BatchNorm, which would hide what else depends on the split.

        Returns whether no noise is left.
        """
        norms = [layer for layer in self.objective.modules() if isinstance(layer, _BatchNorm)]
        for layer in norms:
            layer.momentum = 1.0
            if layer.running_mean is None:
                layer.running_mean = torch.zeros(layer.num_features, device=self.device)
                layer.running_var = torch.ones(layer.num_features, device=self.device)
                layer.track_running_stats = True
                self.precision.convert_module(layer)
        if norms:  # real statistics, without which a deep network's values would overflow
            self.run(list(self.objective.phases())[-1], [self.whole], keep=True)
        for module in self.objective.modules():
            if isinstance(module, _BatchNorm | _DropoutNd):
                module.eval()
            for name, value in vars(module).items():  # as attention and RNNs keep their dropout
                if "drop" in name and type(value) is float:
                    vars(module)[name] = 0.0
        for layer in norms:
            layer.eps = max(layer.eps, 1e-3)  # few samples may have next to no variance
        self.noise = _ConstantNoise
        if self.is_noisy():
            self.objective.eval()
        return not self.is_noisy()

    @inconclusive_on_error
    def _perturb_weights(self) -> None:
        """Perturbs the weights as training would, since a layer of zeros hides what feeds it."""
        self.precision.convert_module(self.objective.to(self.device).float())
        self.objective.requires_grad_(False)  # so that its passes keep no activations
        seed_all(*self.seed, cuda=self.device.type == "cuda")
        for weight in self.objective.parameters():
            if not nn.parameter.is_lazy(weight) and weight.is_floating_point() and weight.numel():
                noise = torch.randn_like(weight)
                weight.add_(0.1 * noise if weight.abs().max() < 1e-3 else 0.01 * noise * weight)

    def _stop_at_deadline(self, layer: nn.Module, inputs: tuple) -> None:
        if time.monotonic() > self.deadline:
            raise TimeoutError

    def _collate(self, positions: range, seed: int) -> Any:
        chosen = copy.deepcopy([self._probed_samples[position] for position in positions])
        self.samples.seed((*self.seed, seed))
        return self.samples.collate(chosen)

    @functools.cached_property
    def _probed_samples(self) -> list[Any]:
        return self.samples.read(self.indices, self.seed)

    @functools.cached_property
    def _collate_is_random(self) -> bool:
        if self.samples.collate_function in (None, default_collate):
            return False
        first, *others = (self._collate(self.whole, seed) for seed in range(8))
        return not all(equal(first, other) for other in others)


class _ConstantNoise(TorchFunctionMode):
    """Makes each random number the same, so that a sample gets the same noise in any batch."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = getattr(func, "__name__", ""), func(*args, **kwargs or {})
        if name.startswith("dropout"):
            return args[0]
        if name == "normal" and isinstance(args[0], Tensor):
            return args[0] + torch.zeros_like(result)  # its mean
        if name in RANDOM_OPS or name == "normal":
            return result.fill_(0.5 if result.is_floating_point() else 0)
        return result.sort().values if name == "randperm" else result


def rows_of(value: Any, positions: range, size: int) -> Any:
    """Cuts some rows out of each tensor or list that has a row for each of `size` samples."""

    def cut(leaf: Any) -> Any:
        rows = slice(positions.start, positions.stop, positions.step)
        return leaf[rows] if has_rows(leaf, size) else leaf

    return tree_map(cut, value, is_leaf=is_plain_list)


def equal(one: Any, other: Any, tolerance: float = 0) -> bool:
    """Compares the tensors, arrays and numbers in two nested values. `tolerance` is relative."""
    for pair in zip(tree_leaves(one), tree_leaves(other), strict=True):
        if isinstance(pair[0], Tensor | np.ndarray | int | float):
            first, second = (torch.as_tensor(each).double() for each in pair)
            allowed = tolerance * float(first.nan_to_num(0, 0, 0).norm())
            if first.shape != second.shape or not first.allclose(second, 0, allowed, True):
                return False
    return True
