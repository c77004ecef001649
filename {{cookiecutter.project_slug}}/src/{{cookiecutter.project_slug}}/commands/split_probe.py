"""Runs an objective on a few samples, whole and in parts, to see what the split changes."""

import copy
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from lightning.pytorch.plugins import DoublePrecision, Precision
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.utils._pytree import tree_leaves

from ..config import Config
from ..objective import Objective
from ..training.batches import MicroBatch
from ..training.buffers import scratch_buffers
from ..training.calling import call_objective, weigh
from ..training.devices.group import Group
from ..training.samples import Samples
from ..training.seeding import seed_all, seeds
from ..training.whole_batch import WholeBatch, install_hooks, wants_whole_batch

T = TypeVar("T")
PROBED_SAMPLES = 8


def _inconclusive_on_error(test: Callable[..., T]) -> Callable[..., T | None]:
    """A real fault shows again in the first step. Others come from the probe's own batch sizes."""

    @functools.wraps(test)
    def guarded(*args: Any) -> T | None:
        try:
            with warnings.catch_warnings(action="ignore"):
                return test(*args)
        except Exception:
            return None

    return guarded


class SplitProbe:
    """It converts and freezes the objective, so give it one that is not going to be trained."""

    def __init__(
        self, config: Config, objective: Objective, samples: Samples, device: torch.device
    ) -> None:
        self.objective, self.samples, self.device = objective, samples, device
        # Never 16 bits, whose rounding would hide a small difference.
        self.precision = DoublePrecision() if "64" in config.trainer.precision else Precision()
        # GPUs may compute float32 convolutions with 10 bits (TF32).
        self.tolerance = 1e-3 if device.type == "cuda" else 2e-5
        self.seed = (config.seed, 0)
        order = np.random.default_rng(seeds(*self.seed)).permutation(len(samples))
        self.indices = order[: min(config.batch_size, PROBED_SAMPLES)].tolist()
        self.size = len(self.indices)
        install_hooks(objective)
        self._prepare_objective()

    @_inconclusive_on_error
    def _prepare_objective(self) -> None:
        self.precision.convert_module(self.objective.to(self.device).float())
        self.objective.requires_grad_(False)  # so that its passes keep no activations

    @_inconclusive_on_error
    def finds_unseeded_samples(self) -> bool:
        first, second = (self.samples.read(self.indices[:2], self.seed) for _ in range(2))
        return any(
            isinstance(one, Tensor | np.ndarray) and not _equal(one, other)
            for one, other in zip(tree_leaves(first), tree_leaves(second), strict=True)
        )

    @_inconclusive_on_error
    def finds_noise(self) -> bool:
        return any(map(self._is_noisy, self.objective.phases()))

    @_inconclusive_on_error
    def find_updated_buffer(self) -> str | None:
        """One that is not BatchNorm's, and that a second pass changes again, unlike a cache."""
        states = []
        for _ in range(2):
            for phase in self.objective.phases():
                self._loss(phase, [range(self.size)], keep_buffers=True)
            states.append({name: b.clone() for name, b in self.objective.named_buffers()})
        for name, buffer in states[0].items():
            layer = self.objective.get_submodule(name.rpartition(".")[0])
            if not isinstance(layer, _BatchNorm) and not _equal(buffer, states[1][name]):
                return name
        return None

    @_inconclusive_on_error
    def find_loss_that_depends_on_the_split(self) -> tuple[float, float] | None:
        """The whole batch's loss and its parts' mean, if they differ. Call it last."""
        for layer in self.objective.modules():
            if isinstance(layer, _BatchNorm) and layer.running_mean is None:
                return None  # it always mixes samples, which would hide what the loss does
            if isinstance(layer, _BatchNorm | _DropoutNd):
                layer.eval()
        if self.finds_noise():
            self.objective.eval()
        positions = range(self.size)
        splits = [positions[n : n + 1] for n in positions], [positions[0::2], positions[1::2]]
        for phase in self.objective.phases():
            if self.size < 2 or self._is_noisy(phase):
                continue
            whole = float(self._loss(phase, [positions]))
            for parts in splits:
                mean = _inconclusive_on_error(self._loss)(phase, parts)
                if mean is not None and self._differ(whole, float(mean)):
                    return whole, float(mean)
        return None

    def _is_noisy(self, phase: str) -> bool:
        first, second = (float(self._loss(phase, [range(self.size)], seed)) for seed in range(2))
        return self._differ(first, second)

    def _differ(self, one: float, other: float) -> bool:
        close = math.isclose(one, other, rel_tol=self.tolerance, abs_tol=1e-7)
        return math.isfinite(one) and not close

    @functools.cached_property
    def _probed_samples(self) -> list[Any]:
        return self.samples.read(self.indices, self.seed)

    def _loss(
        self, phase: str, parts: list[range], seed: int = 0, keep_buffers: bool = False
    ) -> Tensor:
        """The loss that a step would compute from these micro-batches."""
        micro_batches = []
        for positions in parts:
            chosen = copy.deepcopy([self._probed_samples[position] for position in positions])
            seed_all(*self.seed, seed)
            batch = self.precision.convert_input(self.samples.collate(chosen))
            input, target = move_data_to_device(batch, self.device)
            micro_batches.append(MicroBatch(positions, self.seed, input=input, target=target))
        size = sum(map(len, parts))
        weigh(self.objective, micro_batches, size, Group())
        whole_batch = WholeBatch(size, Group())

        def run(part: MicroBatch) -> Tensor:
            seed_all(*self.seed, seed, cuda=self.device.type == "cuda")
            with (
                self.precision.forward_context(),
                scratch_buffers(self.objective, not keep_buffers),
            ):
                return call_objective(self.objective, part, phase, whole_batch).loss

        if wants_whole_batch(self.objective) and len(parts) > 1:
            with whole_batch.collecting():
                for part in micro_batches:
                    run(part)
        return torch.stack([run(part) * part.weight for part in micro_batches if part.weight]).sum()


def _equal(one: Any, other: Any) -> bool:
    one, other = torch.as_tensor(one), torch.as_tensor(other)
    return one.shape == other.shape and bool(((one == other) | (one != one)).all())
