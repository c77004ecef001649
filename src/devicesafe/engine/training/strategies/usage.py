"""Finds the parameters that no micro-batch of a step has used.

On one device they get no gradient, so the optimizer skips them. On several they get zeros, and
then momentum and weight decay would move them.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..devices.group import Group


class ParameterUsage:
    """Records, with tensor hooks, which parameters get a gradient in a step."""

    def __init__(self) -> None:
        self.used: set[Tensor] = set()
        self.reached: set[Tensor] = set()  # by this backward pass, even with a None gradient
        self.hooks: list[RemovableHandle] = []

    def watch(self, parameter: Tensor, copy: Tensor) -> None:
        """Counts `parameter` as used if a gradient reaches the copy that the forward pass reads."""
        if copy.requires_grad and torch.is_grad_enabled():
            self.hooks.append(copy.register_hook(partial(self._on_gradient, parameter)))

    def watch_replica(self, module: nn.Module, replica: nn.Module) -> None:
        for layer, twin in zip(module.modules(), replica.modules(), strict=True):
            for name, parameter in layer.named_parameters(recurse=False):
                self.watch(parameter, getattr(twin, name))

    def end_pass(self) -> set[Tensor]:
        """Stops watching, and returns the parameters that the backward pass has reached."""
        for hook in self.hooks:
            hook.remove()
        reached, self.reached, self.hooks = self.reached, set(), []
        return reached

    def drop_unused_gradients(self, parameters: list[Tensor], group: Group) -> None:
        """Sets `grad` to None for each parameter that no rank has used. Every rank must call it."""
        self.end_pass()
        used_here = [parameter in self.used for parameter in parameters]
        used_anywhere = group.start_any(used_here)
        pairs = list(zip(parameters, used_here, strict=True))
        if any(parameter.grad is not None and not used for parameter, used in pairs):
            for parameter, used in zip(parameters, used_anywhere(), strict=True):
                if not used:
                    parameter.grad = None
        self.used = set()

    def _on_gradient(self, parameter: Tensor, gradient: Tensor | None) -> None:
        self.reached.add(parameter)
        if gradient is not None:
            self.used.add(parameter)
