"""Ends a run on a NaN or an infinity, before it overwrites a good checkpoint."""

import math

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ....failures import Failure
from ..devices.group import Group
from ..step.buffers import saved_buffers


class FiniteCheck:
    """Checks losses, weights and buffers. Its checks are collectives, so every rank calls them."""

    def __init__(self, objective: nn.Module, group: Group) -> None:
        self.objective, self.group = objective, group
        self.pending_losses: list[tuple[int, Tensor]] = []  # reading one would wait for the GPU
        saved = {buffer for _, _, buffer in saved_buffers(objective)}
        # A buffer that starts with infinities, such as an attention mask, may keep them.
        self.buffer_names = {
            name
            for name, buffer in objective.named_buffers()
            if buffer in saved and _is_finite(buffer)
        }

    def note_loss(self, step: int, loss: Tensor) -> None:
        self.pending_losses.append((step, loss))

    def check_losses(self) -> None:
        """Checks the losses noted since the last check, and names the first step that failed."""
        pending, self.pending_losses = self.pending_losses, []
        broken = self.group.any([not math.isfinite(loss) for _, loss in pending])
        if any(broken):
            step, _ = pending[broken.index(True)]
            raise Failure(f"the loss is not finite at step {step}. The checkpoints are kept.")

    def check_state(self, step: int) -> None:
        """Checks the weights and buffers too, which can overflow while the loss stays finite."""
        self.check_losses()
        buffers = [b for name, b in self.objective.named_buffers() if name in self.buffer_names]
        state = {"weights": self.objective.parameters(), "buffers": buffers}
        broken = self.group.any([not all(map(_is_finite, part)) for part in state.values()])
        if any(broken):
            kind = list(state)[broken.index(True)]
            raise Failure(f"the {kind} are not finite after step {step}. The checkpoints are kept.")


def _is_finite(tensor: Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
        return True
    return bool((tensor.to_local() if isinstance(tensor, DTensor) else tensor).isfinite().all())
