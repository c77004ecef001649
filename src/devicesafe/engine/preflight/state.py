"""Finds what an objective's forward pass changes: parameters, buffers and plain attributes."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..training.step.buffers import get_attributes, saved_buffers, scratch_state
from .probe import Probe, equal, inconclusive_on_error


@inconclusive_on_error
def find_changed_parameter(probe: Probe) -> str | None:
    def checksums() -> dict[str, Any]:
        named = probe.objective.named_parameters()
        return {name: w.abs().sum() for name, w in named if not nn.parameter.is_lazy(w)}

    before = checksums()
    probe.losses()
    return next(iter(_changed(before, checksums(), 1e-6)), None)


@inconclusive_on_error
def find_changing_attributes(probe: Probe) -> list[str]:
    """Names numbers and tensors that no checkpoint holds and, unlike a cache, keep changing."""
    probe.losses()
    before = _unsaved_state(probe.objective)
    probe.losses()
    return _changed(before, _unsaved_state(probe.objective), 1e-6)


@inconclusive_on_error
def has_hidden_state(probe: Probe) -> bool:
    """Whether the same pass, from the same saved state and seed, gives another loss."""
    return any(map(probe.differ, probe.losses(), probe.losses()))


@inconclusive_on_error
def find_state_that_follows_the_data(probe: Probe) -> str | None:
    """Names saved state that each device would update from its own samples alone."""
    objective, states = probe.objective, []
    for parts in ([probe.whole], probe.halves):
        with scratch_state(objective):
            for phase in objective.phases():
                probe.run(phase, parts, keep=True)
            saved = {buffer for _, _, buffer in saved_buffers(objective)}
            buffers = {name: b.clone() for name, b in objective.named_buffers() if b in saved}
            states.append(buffers | get_attributes(objective))
    return next(iter(_changed(states[0], states[1], probe.tolerance)), None)


def _unsaved_state(objective: nn.Module) -> dict[str, Tensor]:
    saved = {buffer for _, _, buffer in saved_buffers(objective)}
    state = {}
    for prefix, layer in objective.named_modules():
        own = dict(layer.named_buffers(recurse=False)) | vars(layer)
        for name, value in own.items() if not isinstance(layer, _BatchNorm) else ():
            is_dense = isinstance(value, Tensor) and value.layout == torch.strided
            if (is_dense or type(value) in (int, float)) and value not in saved:
                copy = value.clone() if is_dense else torch.tensor(value, dtype=torch.float64)
                state[f"{prefix}.{name}".lstrip(".")] = copy
    return state


def _changed(before: dict[str, Any], after: dict[str, Any], tolerance: float = 0) -> list[str]:
    return [name for name in before if not equal(before[name], after[name], tolerance)]
