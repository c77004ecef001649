"""Leaves frozen weights out of checkpoints, and takes them from the rebuilt network on loading."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ....failures import InputError
from ..plain_data import digest

WEIGHTS = ("state_dict", "current_model_state")  # the second is there with weight averaging


class FrozenWeights:
    """The weights that no optimizer trains, as they were built."""

    def __init__(self, objective: nn.Module, optimizers: Iterable[Optimizer]) -> None:
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        trained = {weight for group in groups for weight in group["params"] if weight.requires_grad}
        self.hashes = {
            name: _hash(weight)
            for name, weight in objective.named_parameters(remove_duplicate=False)
            if weight not in trained and not nn.parameter.is_lazy(weight)
        }

    def leave_out_of(self, checkpoint: dict[str, Any]) -> None:
        """A weight that has changed all the same, as by `init_from` or a callback, stays in."""
        kinds = [checkpoint[kind] for kind in WEIGHTS if kind in checkpoint]
        checkpoint["frozen"] = {
            name: built
            for name, built in self.hashes.items()
            if all(name in weights and _hash(weights[name]) == built for weights in kinds)
        }
        for weights in kinds:
            for name in checkpoint["frozen"]:
                del weights[name]


def complete_weights(
    checkpoint: dict[str, Any], module: nn.Module, path: str | Path, prefix: str = ""
) -> None:
    """Adds what was left out, from a module that has just been built. `prefix` is its name."""
    frozen = {
        name: h for name, h in checkpoint.get("frozen", {}).items() if name.startswith(prefix)
    }
    built = module.state_dict() if frozen else {}
    for name, saved in frozen.items():
        if (weight := built.get(name.removeprefix(prefix))) is None:
            continue  # a strict load says that the names do not fit
        weight = weight.to(getattr(torch, saved.partition(" ")[0]))
        if not weight.is_meta and _hash(weight) != saved:  # under fsdp, rank 0 alone has it
            raise InputError(
                f"{path} leaves out its frozen weights, and {name} is now built with other values "
                "than it was trained with. Give the model the same base as then."
            )
        for kind in WEIGHTS:
            checkpoint.get(kind, {})[name] = weight


def _hash(weight: Tensor) -> str:
    return f"{str(weight.dtype).removeprefix('torch.')} {digest([weight, list(weight.shape)])}"
