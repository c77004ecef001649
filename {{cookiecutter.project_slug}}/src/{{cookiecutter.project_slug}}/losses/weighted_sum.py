from typing import Any

from devicesafe.engine import InputError, count_items, suggest
from torch import Tensor, nn


class WeightedSum(nn.Module):
    """Returns each term by name, so that it is logged, and their weighted sum as "loss"."""

    def __init__(
        self,
        terms: dict[str, nn.Module | None],
        weights: dict[str, float] | None = None,
        whole_batch: bool = False,
    ) -> None:
        super().__init__()
        self.whole_batch = whole_batch
        kept = {name: term for name, term in terms.items() if term is not None}
        if not kept or "loss" in kept or not all(isinstance(t, nn.Module) for t in kept.values()):
            raise InputError('terms must be one or more _target_ blocks, none called "loss".')
        # A ModuleDict, because the buffers of modules in a plain dict would never be moved.
        self.terms = nn.ModuleDict(kept)
        self.weights = dict.fromkeys(terms, 1.0) | (weights or {})
        for name, weight in self.weights.items():
            if name not in terms:
                raise InputError(f"weights.{name} belongs to no term. {suggest(name, terms)}")
            if type(weight) not in (int, float):
                raise InputError(f"weights.{name} must be a number, not {weight!r}.")

    def forward(self, prediction: Any, target: Any) -> dict[str, Tensor]:
        values = {name: term(prediction, target) for name, term in self.terms.items()}
        total: Any = sum(self.weights[name] * value for name, value in values.items())
        return {"loss": total, **values}

    def count(self, target: Any) -> Tensor | float | None:
        """What the terms are means over. If they disagree, `train` gives them the whole batch."""
        counts = [count_items(term, target) for term in self.terms.values()]
        return None if any(count is None for count in counts) else counts[0]
