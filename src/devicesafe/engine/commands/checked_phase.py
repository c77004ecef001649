"""One phase of the objective, as a module that the checker can split over virtual GPUs."""

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from lightning.pytorch.plugins import DoublePrecision, HalfPrecision
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn

from ..building.trainable import build_trainable
from ..config import Config
from ..preflight.lightning_module import ready_for_trials
from ..training.devices.group import Group
from ..training.lightning_module.objective import ModuleObjective
from ..training.loading.batches import MicroBatch
from ..training.step.calling import call_objective
from ..training.step.optimizers import parameters_by_phase
from ..training.step.whole_batch import WholeBatch

Examples = tuple[Callable[[list], Any], list[Any]]  # a collate function, and samples for it
PLUGINS = {
    torch.float64: DoublePrecision(),
    torch.float16: HalfPrecision("16-true"),
    torch.bfloat16: HalfPrecision("bf16-true"),
}


def sample_numbers() -> Tensor:
    """Returns the checker's input: two sample indices for each of four replicas, for BatchNorm.

    They are floats, so that the module can tell from their dtype which precision is being checked.
    """
    return torch.arange(8.0)


class CheckedPhase(nn.Module):
    """Takes sample numbers, and collates those samples as the engine does for each device."""

    def __init__(self, config: Config, phase: str, train: Examples, val: Examples) -> None:
        super().__init__()
        self.objective, self.phase = build_trainable(config), phase
        if isinstance(self.objective, ModuleObjective):
            ready_for_trials(config, self.objective, with_validation=True)
        self.last_phase = list(self.objective.phases())[-1]
        trained = set(parameters_by_phase(self.objective)[phase])
        for weight in self.objective.parameters():
            if weight not in trained:
                weight.requires_grad_(False)
        self.in_eval_mode = [name for name, layer in self.named_modules() if not layer.training]

        def load(numbers: list[float], training: bool) -> Any:
            """A closure, so that the checker does not take the samples for the module's state."""
            collate, samples = train if training else val
            return collate(copy.deepcopy([samples[int(n)] for n in numbers]))

        self.load = load

    def train(self, mode: bool = True) -> Self:
        """As in the engine, a layer that was built in eval mode stays in it."""
        super().train(mode)
        for name in self.in_eval_mode:
            self.get_submodule(name).training = False
        return self

    def forward(self, numbers: Tensor) -> Tensor:
        batch = self.load(numbers.tolist(), self.training)
        if numbers.dtype in PLUGINS:
            batch = PLUGINS[numbers.dtype].convert_input(batch)
        input, target = move_data_to_device(batch, numbers.device)
        self.objective.count(input, target)
        part = MicroBatch(range(len(numbers)), (), input=input, target=target)
        phase = self.phase if self.training else self.last_phase
        output = call_objective(self.objective, part, phase, WholeBatch(part.rows, Group()))
        return output.loss.reshape(1).to(numbers.device)
