"""Weighted means by name, over micro-batches and ranks."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from ..devices.group import Group


class Means:
    """Accumulates weighted means. A name that only some micro-batches give is a mean over those."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor | float] = {}
        self.weights: dict[str, float] = defaultdict(float)

    def add(self, means: Mapping[str, Tensor | float], weight: float) -> None:
        """Adds one micro-batch's means. The sums stay on their device, so no GPU is awaited."""
        if not weight:
            return  # the mean of nothing is NaN
        for name, mean in means.items():
            mean = mean.detach().to(torch.float64, copy=True) if isinstance(mean, Tensor) else mean
            share = mean if weight == 1 else mean * weight
            self.sums[name] = self.sums[name] + share if name in self.sums else share
            self.weights[name] += weight

    def total(self, name: str) -> Tensor:
        """This process's weighted sum."""
        return torch.as_tensor(self.sums.get(name, 0.0), dtype=torch.float64)

    def compute(self, group: Group) -> dict[str, float]:
        """All-gathers the sums, and returns the means over all ranks. Every rank must call it."""
        own = {name: (float(self.sums[name]), self.weights[name]) for name in self.sums}
        sums: dict[str, float] = defaultdict(float)
        weights: dict[str, float] = defaultdict(float)
        for of_rank in group.all_gather(own):
            for name, (value, weight) in of_rank.items():
                sums[name] += value
                weights[name] += weight
        return {name: sums[name] / weights[name] for name in sums}
