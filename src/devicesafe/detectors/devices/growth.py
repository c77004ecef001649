"""Finds memory that grows with every step, and the line that creates the retained tensors."""

import weakref
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ...places import Place, user_line
from ...simulator.accounts import BLOCK, Account
from ...simulator.events import OpRan
from ...simulator.placement import storage_notes
from ...sizes import format_size
from ...watching.link import link
from ...watching.ranks import Finishing
from ...watching.report import warning
from ..training import BackwardPass, ModelCalled, OptimizerSteps

STEPS = 4  # memory must grow in this many consecutive steps, up to the last one
SCALAR = 16  # bytes per step that are ignored, since a list of detached losses is harmless


@dataclass
class Trend:
    """Tracks whether an amount grows from step to step."""

    held: int
    streak: int = 0
    last_growth: int = 0
    was_released: bool = False  # it has shrunk before, as at the end of an epoch, so it is bounded

    def update(self, held: int, least: int) -> None:
        self.was_released |= held < self.held and self.streak > 1
        self.last_growth = held - self.held
        self.streak = self.streak + 1 if self.last_growth > least else 0
        self.held = held

    @property
    def is_growing(self) -> bool:
        return self.streak >= STEPS and not self.was_released


class _Graph:
    """A marker on one loss's autograd graph, which is freed with that graph."""


class GrowthProbe:
    def __init__(self) -> None:
        self.trends: dict[tuple[Account, Place], Trend] = {}
        self.graphs: weakref.WeakSet[_Graph] = weakref.WeakSet()
        self.graph_trend = Trend(0)
        self.loss: weakref.ref | None = None
        self.made_at: Place | None = None
        self.kept_at: Place | None = None
        self.has_run_backward = False
        self.evaluation: tuple[Place, Trend] | None = None  # calls in eval mode that build a graph

    def on_backward(self, event: BackwardPass) -> None:
        self.has_run_backward, self.evaluation = True, None
        for root in event.roots[:1]:
            if isinstance(root, Tensor) and root.grad_fn is not None:
                node: Any = root.grad_fn
                self.graphs.add(node.metadata.setdefault("devicesafe", _Graph()))
                allocation = storage_notes(root).get("_allocation")
                self.loss, self.made_at = weakref.ref(root), getattr(allocation, "place", None)

    def on_op(self, event: OpRan) -> None:
        if (
            event.name in ("add", "add_")
            and self.loss
            and any(t is self.loss() for t in event.inputs)
        ):
            self.kept_at = user_line()  # `total += loss`

    def on_call(self, event: ModelCalled) -> None:
        if not any(weight.requires_grad for weight in nn.Module.parameters(event.module)):
            return
        held = sum(account.bytes.current for _, account in link.accounts)
        if event.module.training:
            self._judge_evaluation()
        elif self.evaluation is None:
            self.evaluation = event.place, Trend(held)
        elif self.evaluation[0] == event.place:
            self.evaluation[1].update(held, BLOCK)

    def on_step(self, event: OptimizerSteps) -> None:
        if not self.has_run_backward:  # a second optimizer in the same step
            return
        self.has_run_backward = False
        self.graph_trend.update(len(self.graphs), 0)
        for _, account in link.accounts:
            for place, held in list(account.by_line.items()):
                self.trends.setdefault((account, place), Trend(held)).update(held, SCALAR)

    def on_finish(self, event: Finishing) -> None:
        self._judge_evaluation()
        growing = {place: t for (_, place), t in self.trends.items() if t.is_growing}
        fix = "Keep `.item()` or `.detach().cpu()` in place of the tensor, or keep only the latest."
        if growing:
            place = max(growing, key=lambda place: growing[place].last_growth)
            total = sum(trend.last_growth for trend in growing.values())
            message = (
                f"GPU memory grew in each of the last {growing[place].streak} steps, most recently "
                f"by {format_size(total)} a step. Most of what is kept was made here."
            )
            link.send(warning("memory_growth", place, message, fix))
        elif self.graph_trend.is_growing and (kept := self.kept_at or self.made_at):
            message = (
                f"The losses of {self.graph_trend.held} steps are kept with their autograd graphs, "
                "so memory grows with every step."
            )
            link.send(warning("memory_growth", kept, message, fix))
        self.trends, self.graph_trend = {}, Trend(0)

    def _judge_evaluation(self) -> None:
        if self.evaluation and self.evaluation[1].is_growing:
            place, trend = self.evaluation
            message = (
                f"GPU memory grows by {format_size(trend.last_growth)} with each call in eval "
                "mode, since its autograd graph is kept and no backward pass frees it."
            )
            link.send(warning("memory_growth", place, message, "Evaluate under torch.no_grad()."))
        self.evaluation = None
