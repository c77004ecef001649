"""FSDP2. Its checkpoints hold full, unsharded tensors, like those of every other strategy."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils._pytree import tree_map_only

from ...errors import InputError
from .usage import ParameterUsage

Slot = tuple[nn.Module, str, Tensor]  # a layer, its name for a parameter, and that one's shard


class ShardedStrategy(DDPStrategy):
    """Shards the objective. Each layer of a class named in `layers` is all-gathered on its own."""

    def __init__(self, objective: nn.Module, layers: list[str]) -> None:
        super().__init__()
        self.objective, self.layers, self.usage = objective, layers, ParameterUsage()

    def configure_ddp(self) -> None:
        for name, parameter in self.objective.named_parameters():
            if parameter.dim() == 0:
                raise InputError(f"fsdp cannot shard the scalar {name}: give it the shape (1,).")
        world: Any = torch.distributed.group.WORLD  # a new group would forget our timeout
        mesh = DeviceMesh.from_group(world, self.root_device.type)
        named = [m for m in self.objective.modules() if type(m).__name__ in self.layers]
        for unit in dict.fromkeys([*reversed(named), self.objective]):
            slots = _unsharded_slots(unit)
            sharded = fully_shard(unit, mesh=mesh)
            # Ranks that use different parameters must still reduce the same ones.
            if hasattr(sharded, "set_reduce_scatter_unused_params"):  # older torch lacks it
                sharded.set_reduce_scatter_unused_params(True)
            shards = [(layer, name, getattr(layer, name)) for layer, name in slots]
            unit.register_forward_pre_hook(torch.compiler.disable(partial(self._watch, shards)))

    def _watch(self, slots: list[Slot], *_: Any) -> None:
        """Tracks which parameters get a gradient. It runs after FSDP's hook has gathered them."""
        for layer, name, shard in slots:
            self.usage.watch(shard, getattr(layer, name))

    def reshard(self) -> None:
        """Frees the outermost gathered parameters, which FSDP would keep until a backward pass."""
        if isinstance(self.objective, FSDPModule):
            self.objective.reshard()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return _unsharded(super().lightning_module_state_dict())

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
        return _unsharded(super().optimizer_state(optimizer))

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Shards the state first, since loading would move all of it to this rank's GPU."""
        states = map(_sharded_state, self.optimizers, checkpoint["optimizer_states"])
        super().load_optimizer_state_dict({"optimizer_states": list(states)})


def _sharded_state(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    parameters = [weight for group in optimizer.param_groups for weight in group["params"]]
    state = dict(saved["state"])
    for number, weight in zip(numbers, parameters, strict=False):  # loading reports a mismatch
        if number in state:
            state[number] = {key: _shard_like(weight, item) for key, item in state[number].items()}
    return saved | {"state": state}


def _shard_like(weight: Tensor, value: Any) -> Any:
    if isinstance(weight, DTensor) and getattr(value, "shape", ()) == weight.shape:
        return distribute_tensor(value, weight.device_mesh, weight.placements, src_data_rank=None)
    return value


def _unsharded_slots(unit: nn.Module) -> list[tuple[nn.Module, str]]:
    return [
        (layer, name)
        for layer in unit.modules()
        for name, parameter in layer.named_parameters(recurse=False)
        if not isinstance(parameter, DTensor)
    ]


def _unsharded(state: Any) -> Any:
    """All-gathers each sharded tensor in the state, onto the CPU."""
    return tree_map_only(DTensor, lambda shard: shard.full_tensor().cpu(), state)
