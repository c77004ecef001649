"""Runs an objective on a few samples, whole and in micro-batches, to see what the split changes."""

import copy
import functools
import math
import time
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from lightning.pytorch.plugins import DoublePrecision, Precision
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils._pytree import tree_leaves

from ...config import Config
from ...objective import Objective
from ...training.devices.group import Group
from ...training.devices.layout import Layout
from ...training.loading.batches import MicroBatch
from ...training.loading.samples import Samples
from ...training.scoring.metric_scores import MetricScores, is_torchmetric
from ...training.seeding import seed_all, seeds
from ...training.step.buffers import saved_buffers, scratch_buffers
from ...training.step.calling import Output, call_objective, weigh
from ...training.step.whole_batch import (
    WholeBatch,
    WholeBatchError,
    install_hooks,
    wants_whole_batch,
)

T = TypeVar("T")
PROBED_SAMPLES = 8


def device_and_seconds(config: Config, layout: Layout) -> tuple[torch.device, float]:
    """Where a run's probes go, and for how long.

    A network that needs fsdp may not fit one GPU. The CPU is slow, and the other ranks are waiting.
    """
    if layout.strategy == "fsdp" and layout.accelerator == "cuda":
        return torch.device("cpu"), config.trainer.timeout / 10
    return layout.device, math.inf


def _inconclusive_on_error(test: Callable[..., T]) -> Callable[..., T | None]:
    """Makes a test return None if it raises.

    A real bug shows again in the first step. Other errors come from the probe's unusual batch
    sizes.
    """

    @functools.wraps(test)
    def guarded(probe: "SplitProbe", *args: Any) -> T | None:
        try:
            with warnings.catch_warnings(action="ignore"):
                return test(probe, *args)
        except WholeBatchError:
            raise  # training might not notice, if a size happens to equal a micro-batch's
        except Exception as error:
            probe.ran_out |= isinstance(error, torch.OutOfMemoryError | MemoryError | TimeoutError)
            return None

    return guarded


class SplitProbe:
    """The tests. They modify the objective, so pass a copy, and call them in this file's order."""

    def __init__(
        self,
        config: Config,
        objective: Objective,
        samples: Samples,
        device: torch.device,
        seconds: float = math.inf,
    ) -> None:
        self.objective, self.samples, self.device = objective, samples, device
        # Never 16 bits, whose rounding would hide a small difference.
        self.precision = DoublePrecision() if "64" in config.trainer.precision else Precision()
        # GPUs may compute float32 convolutions with 10 bits (TF32).
        self.tolerance = 1e-3 if device.type == "cuda" else 2e-5
        self.seed = (config.seed, 0)
        order = np.random.default_rng(seeds(*self.seed)).permutation(len(samples))
        self.indices = order[: min(config.batch_size, PROBED_SAMPLES)].tolist()
        self.whole = range(len(self.indices))
        self.halves = [self.whole[0::2], self.whole[1::2]]
        self.deadline = time.monotonic() + seconds
        self.ran_out = False  # of memory or of time
        install_hooks(objective)
        self._prepare_objective()

    @_inconclusive_on_error
    def finds_unseeded_samples(self) -> bool:
        """Whether the dataset gives different samples under the same seed."""
        first, second = (self.samples.read(self.indices[:2], self.seed) for _ in range(2))
        return any(
            isinstance(one, Tensor | np.ndarray) and not _equal(one, other)
            for one, other in zip(tree_leaves(first), tree_leaves(second), strict=True)
        )

    @_inconclusive_on_error
    def find_changed_parameter(self) -> str | None:
        """Names a parameter that the forward pass modifies."""

        def checksums() -> dict[str, Any]:
            named = self.objective.named_parameters()
            return {name: w.abs().sum() for name, w in named if not nn.parameter.is_lazy(w)}

        before = checksums()
        self._losses()
        return _first_change(before, checksums())

    @_inconclusive_on_error
    def find_unsaved_state(self) -> str | None:
        """Describes state that changes with every pass, unlike a cache, and is in no checkpoint."""
        first, before = self._losses(), self._state(saved=False)
        second, after = self._losses(), self._state(saved=False)
        if name := _first_change(before, after):
            return f"`{name}`"
        return "a generator or a cache" if any(map(self._differ, first, second)) else None

    @_inconclusive_on_error
    def find_updated_buffer(self) -> str | None:
        """Names a persistent buffer that the forward pass updates, apart from BatchNorm's."""
        self._losses(keep_buffers=True)
        before = self._state(saved=True)
        self._losses(keep_buffers=True)
        return _first_change(before, self._state(saved=True))

    @_inconclusive_on_error
    def finds_noise(self) -> bool:
        """Whether the loss depends on the seed, as with dropout."""
        return any(map(self._is_noisy, self.objective.phases()))

    @_inconclusive_on_error
    def find_loss_that_depends_on_the_split(self) -> tuple[float, float] | None:
        """Returns the whole batch's loss and the mean of its micro-batches', if they differ."""
        for layer in self.objective.modules():
            if isinstance(layer, _BatchNorm) and layer.running_mean is None:
                return None  # it always mixes samples, which would hide what the loss does
            if isinstance(layer, _BatchNorm | _DropoutNd):
                layer.eval()
        if self.finds_noise():
            self.objective.eval()
        singles = [self.whole[position : position + 1] for position in self.whole]
        for phase in self.objective.phases():
            if len(self.whole) < 2 or self._is_noisy(phase):
                continue
            whole = self._loss(phase, [self.whole])
            for parts in (singles, self.halves):
                mean = _inconclusive_on_error(SplitProbe._loss)(self, phase, parts)
                if mean is not None and self._differ(whole, mean):
                    return whole, mean
        return None

    @_inconclusive_on_error
    def find_metric_that_depends_on_the_split(self, metrics: dict[str, Any]) -> str | None:
        callables = {name: metric for name, metric in metrics.items() if not is_torchmetric(metric)}
        phase = list(self.objective.eval().phases())[-1]
        if not callables or self._is_noisy(phase):
            return None
        results = []
        for parts in ([self.whole], self.halves):
            scores = MetricScores(callables, self.device)
            for part, _, prediction in self._run(phase, parts):
                scores.add(prediction, part.target, part.rows)
            results.append(scores.compute(Group()))
        whole, halves = results
        return next((name for name in whole if self._differ(whole[name], halves[name])), None)

    @_inconclusive_on_error
    def validate(self, indices: list[int]) -> Output:
        """Runs the objective in eval mode on the samples at `indices`."""
        self._probed_samples = self.samples.read(indices, self.seed)
        self.whole = range(len(indices))
        return self._run(list(self.objective.eval().phases())[-1], [self.whole])[0]

    @_inconclusive_on_error
    def _prepare_objective(self) -> None:
        """Perturbs the weights as training would, since a layer of zeros hides what feeds it."""
        self.precision.convert_module(self.objective.to(self.device).float())
        self.objective.requires_grad_(False)  # so that its passes keep no activations
        seed_all(*self.seed, cuda=self.device.type == "cuda")
        for weight in self.objective.parameters():
            if not nn.parameter.is_lazy(weight) and weight.is_floating_point() and weight.numel():
                noise = torch.randn_like(weight)
                weight.add_(0.1 * noise if weight.abs().max() < 1e-3 else 0.01 * noise * weight)

    def _state(self, saved: bool) -> dict[str, Any]:
        """Copies the persistent buffers if `saved`, or else the other buffers and plain numbers.

        BatchNorm layers are left out.
        """
        in_checkpoints = {buffer for _, _, buffer in saved_buffers(self.objective)}
        state: dict[str, Any] = {}
        for prefix, layer in self.objective.named_modules():
            own = dict(layer.named_buffers(recurse=False)) | ({} if saved else vars(layer))
            for name, value in own.items() if not isinstance(layer, _BatchNorm) else ():
                is_dense = isinstance(value, Tensor) and value.layout == torch.strided
                if (is_dense or type(value) in (int, float)) and (value in in_checkpoints) == saved:
                    state[f"{prefix}.{name}".lstrip(".")] = torch.as_tensor(value).clone()
        return state

    def _stop_at_deadline(self, layer: nn.Module, inputs: tuple) -> None:
        if time.monotonic() > self.deadline:
            raise TimeoutError

    def _is_noisy(self, phase: str) -> bool:
        first, *others = (self._loss(phase, [self.whole], seed) for seed in range(3))
        return any(self._differ(first, other) for other in others)

    def _differ(self, one: float, other: float) -> bool:
        close = math.isclose(one, other, rel_tol=self.tolerance, abs_tol=1e-7)
        return math.isfinite(one) and not close

    def _losses(self, keep_buffers: bool = False) -> list[float]:
        return [self._loss(name, [self.whole], 0, keep_buffers) for name in self.objective.phases()]

    def _loss(
        self, phase: str, parts: list[range], seed: int = 0, keep_buffers: bool = False
    ) -> float:
        """The loss that a step would compute from these micro-batches."""
        outputs = self._run(phase, parts, seed, keep_buffers)
        return sum(float(terms["loss"]) * part.weight for part, terms, _ in outputs if part.weight)

    @functools.cached_property
    def _probed_samples(self) -> list[Any]:
        return self.samples.read(self.indices, self.seed)

    def _run(
        self, phase: str, parts: list[range], seed: int = 0, keep_buffers: bool = False
    ) -> list[Output]:
        micro_batches = []
        for positions in parts:
            chosen = copy.deepcopy([self._probed_samples[position] for position in positions])
            seed_all(*self.seed, seed)
            batch = self.precision.convert_input(self.samples.collate(chosen))
            input, target = move_data_to_device(batch, self.device)
            micro_batches.append(MicroBatch(positions, self.seed, input=input, target=target))
        weigh(self.objective, micro_batches, len(self.whole), Group())
        whole_batch = WholeBatch(len(self.whole), Group())

        def run(part: MicroBatch) -> Output:
            seed_all(*self.seed, seed, cuda=self.device.type == "cuda")
            with (
                self.precision.forward_context(),
                register_module_forward_pre_hook(self._stop_at_deadline),
                scratch_buffers(self.objective, enabled=not keep_buffers),
            ):
                return call_objective(self.objective, part, phase, whole_batch)

        if wants_whole_batch(self.objective) and len(parts) > 1:
            with whole_batch.collecting():
                for part in micro_batches:
                    run(part)
        return [run(part) for part in micro_batches]


def _first_change(before: dict[str, Tensor], after: dict[str, Tensor]) -> str | None:
    return next((name for name in before if not _equal(before[name], after[name])), None)


def _equal(one: Any, other: Any) -> bool:
    one, other = torch.as_tensor(one), torch.as_tensor(other)
    return one.shape == other.shape and one.double().allclose(other.double(), 1e-6, equal_nan=True)
