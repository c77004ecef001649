"""What the engine needs of an objective."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


class Objective(nn.Module):
    """Only for annotations. A project's own class, in its objective.py, has these members too.

    It is called as `objective(input, target, phase)`, and returns `(loss, prediction)`.
    """

    model: nn.Module
    loss: Any
    count: Callable[[Any, Any], Tensor | float | None]
    phases: Callable[[], dict[str, list[nn.Module]]]
