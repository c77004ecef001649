"""Finds a collective whose result feeds the loss, but through which no gradient flows back."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...findings import Finding
from ...places import Place, stack, user_line
from ...simulator.events import CollectiveStarts, OpRan
from ...simulator.functions import gradients
from ...simulator.functions.gradients import grad_fn_of, in_backward
from ...simulator.placement import storage_notes, tensors_in
from ...watching.link import link
from ...watching.report import error, warning
from ..hangs.collectives import group_ranks, public_name, sent_tensors
from ..training import ActivationsExchanged, BackwardPass, OptimizerSteps, Training

CUT = "_cut_at"  # marks the storage of each value computed from such a collective


class GradientProbe:
    def __init__(self, training: Training) -> None:
        self.training = training
        self.has_cut = False
        self.suspect: Place | None = None

    def on_collective(self, event: CollectiveStarts) -> None:
        name = public_name(event.call)
        sent = list(filter(grad_fn_of, sent_tensors(event.call)))
        if not sent or event.group.size() < 2 or _has_backward():
            return
        if name == "all_reduce":  # a scalar's, or a model-parallel one, needs no backward
            if sent[0].numel() == 1 or group_ranks(event.group) != self.training.peers:
                return
        elif name not in ("all_gather", "gather", "all_to_all"):
            return
        # Only this rank's part is marked: a script that replaces it with the original keeps the
        # gradient.
        parts = list(tensors_in(event.call.args[:1]))
        for part in parts[event.group.rank() :][:1] if len(parts) > 1 else parts:
            storage_notes(part)[CUT], self.has_cut = user_line(), True

    def on_op(self, event: OpRan) -> None:
        if not self.has_cut or event.is_collective or in_backward():
            return
        # The original is copied back in.
        if event.name == "copy_" and event.inputs[1].requires_grad:
            storage_notes(event.inputs[0]).pop(CUT, None)
        elif cut := next(filter(None, map(_cut_at, event.inputs)), None):
            is_new = event.name.endswith(("_like", "new_empty", "new_zeros", "new_ones"))
            for tensor in event.outputs if not is_new else ():
                if tensor.is_floating_point() and not isinstance(tensor, torch.nn.Parameter):
                    storage_notes(tensor)[CUT] = cut

    def on_backward(self, event: BackwardPass) -> None:
        for root in tensors_in(event.roots) if self.has_cut else ():
            self.suspect = self.suspect or _cut_at(root)
            if self.suspect and not root.requires_grad:  # torch is about to raise
                self._report(error)
        self.has_cut = False

    def on_exchange(self, event: ActivationsExchanged) -> None:
        self.suspect = None  # the script sends the gradients back itself

    def on_step(self, event: OptimizerSteps) -> None:
        self._report(warning)

    def _report(self, severity: Callable[..., Finding]) -> None:
        if self.suspect:
            message = (
                "The loss uses this collective's result, but no gradient flows back through it."
            )
            fix = (
                "Use the differentiable collective from torch.distributed.nn.functional. If "
                "no gradient should flow, say so with .detach()."
            )
            link.send(severity("cut_gradient", self.suspect, message, fix))
        self.suspect = None


def _cut_at(tensor: Tensor) -> Place | None:
    return storage_notes(tensor).get(CUT)


def _has_backward() -> bool:
    """Whether the collective is part of an autograd Function, or of a functional collective."""
    return any(
        frame.f_code is gradients.apply_function.__code__
        or frame.f_code.co_filename.endswith("_functional_collectives.py")
        for frame, _ in stack()
    )
