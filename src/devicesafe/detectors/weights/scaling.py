"""Finds gradients that are clipped while they still carry a GradScaler's loss scale."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...places import stack, user_line
from ...simulator.events import OpRan
from ...simulator.functions.gradients import in_backward
from ...simulator.placement import storage_notes
from ...watching.hooks import around
from ...watching.link import link
from ...watching.report import error
from ..training import BackwardPass, OptimizerSteps

SCALER = "torch.amp.grad_scaler:GradScaler"
SCALED = "_carries_scale"  # marks a gradient's storage
NORMS = ("linalg_vector_norm", "_foreach_norm", "norm", "pow", "_foreach_powsum")
FIX = "Call scaler.unscale_(optimizer) before it, once in each step."


class ScalingProbe:
    def __init__(self) -> None:
        self.has_scaled_loss = self.is_scaled = False
        self.has_norm = self.knows_the_scale = False

    @around(f"{SCALER}.scale")
    def scale(self, original: Callable, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.has_scaled_loss = scaler.is_enabled() and scaler._init_scale != 1
        return original(scaler, *args, **kwargs)

    @around(f"{SCALER}.get_scale")
    def get_scale(self, original: Callable, scaler: Any) -> float:
        self.knows_the_scale = True  # a script may clip to its bound times the scale
        return original(scaler)

    def on_backward(self, event: BackwardPass) -> None:
        self.is_scaled, self.has_scaled_loss, self.has_norm = self.has_scaled_loss, False, False

    def on_step(self, event: OptimizerSteps) -> None:
        self.has_norm = self.knows_the_scale = False

    def on_op(self, event: OpRan) -> None:
        if not self.is_scaled:
            return
        if in_backward():
            if hasattr(torch._C._current_autograd_node(), "variable"):
                for gradient in (*event.outputs, *event.written):
                    storage_notes(gradient)[SCALED] = True
        elif event.name.startswith("_amp_foreach_non_finite_check_and_unscale"):
            for gradient in event.written:
                storage_notes(gradient).pop(SCALED, None)
        elif event.name in NORMS:
            self.has_norm |= any(map(_is_scaled, event.inputs))
        elif any(map(_is_scaled, event.written)) and not self.knows_the_scale:
            rescales = event.name.removeprefix("_foreach_") in ("mul_", "div_") and self.has_norm
            if ("clamp" in event.name or rescales) and not _in_optimizer():
                self.is_scaled = False
                message = (
                    "This clips gradients that still carry the loss scale. Once they are unscaled, "
                    "they are that many times too small, and the model hardly learns."
                )
                link.send(error("clipped_scaled", user_line(), message, FIX))


def _is_scaled(tensor: Tensor) -> bool:
    return SCALED in storage_notes(tensor)


def _in_optimizer() -> bool:
    """A fused optimizer unscales by itself."""
    return any(frame.f_code.co_name == "_maybe_opt_step" for frame, _ in stack())
