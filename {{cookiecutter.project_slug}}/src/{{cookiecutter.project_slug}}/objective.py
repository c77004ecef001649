"""What a training step computes. Edit it, or name a subclass as `objective` in the config.

The engine calls it on each micro-batch, and does the backward pass and the optimizer step.
"""

from typing import Any

from devicesafe.engine import count_items
from torch import Tensor, nn


class Objective(nn.Module):
    def __init__(self, model: nn.Module, loss: Any) -> None:
        super().__init__()
        self.model = model
        self.loss = loss

    def forward(
        self, input: Any, target: Any, phase: str = "main"
    ) -> tuple[Tensor | dict[str, Tensor], Any]:
        """Returns the micro-batch's loss, and the prediction for the metrics.

        To log several terms, return a dict of them with their total under "loss".
        `phase` is a key of `phases()`, and matters only if there are several.
        """
        if self.loss is None:  # `loss: null` in the config: the model computes its own
            return self.model(input, target), None
        prediction = self.model(input)
        return self.loss(prediction, target), prediction

    def count(self, input: Any, target: Any) -> Tensor | float | None:
        """How many items the loss averages over, such as tokens. None means the samples.

        Micro-batches are weighted by it, so that together they give the whole batch's mean.
        """
        return count_items(self.loss, target)

    def phases(self) -> dict[str, list[nn.Module]]:
        """The modules that each phase trains.

        A step runs the phases in order on one batch, each with its own optimizer, as a GAN needs.
        Validation runs the last phase.
        """
        return {"main": [self.model, self.loss]}  # a loss may have parameters too
