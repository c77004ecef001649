"""One phase of the objective, as a module that the checker can split over virtual GPUs."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.plugins import DoublePrecision, HalfPrecision
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn

from ..config import Config
from ..training.batches import MicroBatch
from ..training.calling import call_objective
from ..training.devices.group import Group
from ..training.optimizers import parameters_by_phase
from ..training.whole_batch import WholeBatch
from .parts import build_objective

AUTOCAST = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}
WEIGHTS = {"64": torch.float64, "64-true": torch.float64, "bf16-true": torch.bfloat16}
PLUGINS = {
    torch.float64: DoublePrecision(),
    torch.float16: HalfPrecision("16-true"),
    torch.bfloat16: HalfPrecision("bf16-true"),
}


def sample_numbers() -> Tensor:
    """The checker's input: two samples for each of four replicas, as BatchNorm needs.

    They are floats, so that their dtype tells the module in which one it is being checked.
    """
    return torch.arange(8.0)


class CheckedPhase(nn.Module):
    """Takes sample numbers, and collates those samples as the engine does for each device."""

    def __init__(
        self, config: Config, phase: str, collate: Callable[[list], Any], samples: list[Any]
    ) -> None:
        super().__init__()
        self.objective, self.phase = build_objective(config), phase
        self.last_phase = list(self.objective.phases())[-1]
        trained = set(parameters_by_phase(self.objective)[phase])
        for weight in self.objective.parameters():
            if weight not in trained:
                weight.requires_grad_(False)
        self.autocast_dtype = AUTOCAST.get(config.trainer.precision)
        self.dtype = WEIGHTS.get(config.trainer.precision)
        if self.dtype:
            self.objective.to(self.dtype)
        # In a closure, so that the checker does not take the samples for the module's state.
        self.load = lambda numbers: collate(copy.deepcopy([samples[int(n)] for n in numbers]))

    def forward(self, numbers: Tensor) -> Tensor:
        batch, dtype = self.load(numbers.tolist()), self.dtype or numbers.dtype
        if dtype in PLUGINS:
            batch = PLUGINS[dtype].convert_input(batch)
        input, target = move_data_to_device(batch, numbers.device)
        self.objective.count(input, target)
        part = MicroBatch(range(len(numbers)), (), input=input, target=target)
        phase = self.phase if self.training else self.last_phase
        with self._precision(numbers.device):
            output = call_objective(self.objective, part, phase, WholeBatch(part.rows, Group()))
        return output.loss.reshape(1).to(numbers.device)

    def _precision(self, device: torch.device) -> contextlib.AbstractContextManager:
        if self.autocast_dtype is None:
            return contextlib.nullcontext()
        return torch.autocast(device.type, self.autocast_dtype)
