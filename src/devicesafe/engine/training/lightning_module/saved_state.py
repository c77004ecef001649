"""The attributes that a module's steps and hooks have changed, which a resumed run needs.

Lightning saves none of them, so there a list, a counter or a metric starts again in mid-epoch.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torchmetrics import Metric, SumMetric

from ..plain_data import NotPlain, decode, digest, encode
from .overrides import give_added_keys


@functools.cache
def _base_names(is_metric: bool) -> set[str]:
    """What the base classes keep, apart from the mode and a metric's number of updates."""
    if is_metric:
        return {name for name in vars(SumMetric()) if name[0] == "_"} - {"_update_count"}
    return {*vars(LightningModule()), "log"} - {"training"}


def own_attributes(layer: nn.Module) -> dict[str, Any]:
    base = _base_names(isinstance(layer, Metric))
    return {name: value for name, value in vars(layer).items() if name not in base}


class SavedState:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.at_start = {path: digest(value) for path, value in self._attributes()}

    def get(self) -> dict[str, Any]:
        changed = {p: v for p, v in self._attributes() if self.at_start.get(p) != digest(v)}
        frozen = [name for name, w in self.model.named_parameters() if not w.requires_grad]
        return {"attributes": changed, "frozen": frozen}

    def set(self, state: dict[str, Any], device: torch.device) -> None:
        layers, frozen = dict(self.model.named_modules()), set(state["frozen"])
        for path, value in state["attributes"].items():
            layer, _, name = path.rpartition(".")
            with contextlib.suppress(NotPlain, KeyError):  # an edit has removed its class or layer
                vars(layers[layer])[name] = decode(value, device)
        for name, weight in self.model.named_parameters():
            weight.requires_grad_(name not in frozen)

    def _attributes(self) -> Iterator[tuple[str, Any]]:
        for prefix, layer in self.model.named_modules():
            for name, value in own_attributes(layer).items():
                with contextlib.suppress(NotPlain):
                    yield f"{prefix}.{name}", encode(value)


def restore_module(model: Any, checkpoint: dict[str, Any], device: torch.device) -> None:
    """For use after training: gives it the attributes that it had, and empty metrics."""
    give_added_keys(model, checkpoint)
    SavedState(model).set(checkpoint["lightning_module"], device)
    for layer in model.modules():
        if isinstance(layer, Metric):
            layer.reset()
