"""FSDP2. Its checkpoints hold full, unsharded tensors, like those of every other strategy."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy, Strategy
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from ....failures import InputError
from ..devices.group import Group
from ..loading.batches import MicroBatch
from ..step.calling import Output
from ..step.objective import Objective
from .first_rank import lacks_weights, take_other_tensors, whole_weight
from .parallelism import Call
from .ranks import Ranks
from .usage import ParameterUsage

Slot = tuple[nn.Module, str]  # a layer, and its name for a parameter


class ShardedStrategy(DDPStrategy):
    """Shards the objective. Each layer of a class named in `layers` is all-gathered on its own."""

    def __init__(self, objective: nn.Module, layers: list[str]) -> None:
        super().__init__()
        self.objective, self.layers, self.usage = objective, layers, ParameterUsage()

    def setup(self, trainer: Trainer) -> None:
        """Shards first. DDP's own setup would begin by moving the whole network to the GPU."""
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        for name, parameter in self.objective.named_parameters():
            if nn.parameter.is_lazy(parameter):
                raise InputError(f"fsdp cannot shard the lazy {name}: give its layer a size.")
            if parameter.dim() == 0:
                raise InputError(f"fsdp cannot shard the scalar {name}: give it the shape (1,).")
        group: Any = trainer.lightning_module.group
        (from_rank_0,) = group.any([lacks_weights(self.objective)])
        if from_rank_0:
            take_other_tensors(self.objective, group)
        values = partial(whole_weight, device=self.root_device) if from_rank_0 else Tensor.detach
        with _only_shards_on_the_device(self.objective, values):
            slots_by_unit = self._shard()
        self.units = set(slots_by_unit) - {self.objective}
        self.model_to_device()  # for the buffers
        for unit, slots in slots_by_unit.items():
            shards = {slot: getattr(*slot) for slot in slots}
            unit.register_forward_pre_hook(torch.compiler.disable(partial(self._watch, shards)))
        self.root_shards = {slot: getattr(*slot) for slot in slots_by_unit[self.objective]}
        vars(self.objective)["run_gathered"] = lambda function: function()
        register_fsdp_forward_method(self.objective, "run_gathered")
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def teardown(self) -> None:
        """Lightning's own would copy every rank's weights and optimizer state into the RAM."""
        assert self.accelerator is not None
        for part in (self.precision_plugin, self.accelerator, self.checkpoint_io):
            part.teardown()

    def _shard(self) -> dict[nn.Module, list[Slot]]:
        """Returns each unit that is gathered at once, with the parameters that belong to it."""
        world: Any = torch.distributed.group.WORLD  # a new group would forget our timeout
        mesh = DeviceMesh.from_group(world, self.root_device.type)
        named = [m for m in self.objective.modules() if type(m).__name__ in self.layers]
        slots_by_unit = {}
        for unit in dict.fromkeys([*reversed(named), self.objective]):
            slots_by_unit[unit] = _unsharded_slots(unit)
            sharded = fully_shard(unit, mesh=mesh)
            # Ranks that use different parameters must still reduce the same ones.
            if hasattr(sharded, "set_reduce_scatter_unused_params"):  # older torch lacks it
                sharded.set_reduce_scatter_unused_params(True)
        return slots_by_unit

    def _watch(self, shards: dict[Slot, Tensor], *_: Any) -> None:
        """Tracks which parameters get a gradient. It runs after FSDP's hook has gathered them."""
        for slot, shard in shards.items():
            self.usage.watch(shard, getattr(*slot))

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self._gathered(super().lightning_module_state_dict())

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
        return self._gathered(super().optimizer_state(optimizer))

    def _gathered(self, state: Any) -> Any:
        """Gathers one tensor at a time onto the CPU of rank 0, which alone writes checkpoints."""

        def gather(shard: DTensor) -> Tensor:
            whole = shard.full_tensor()
            return whole.cpu() if self.is_global_zero else torch.empty(0)

        return tree_map_only(DTensor, gather, state)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: Any = None) -> dict[str, Any]:
        """Maps the file into memory, so that a rank reads only its own part of the state."""
        mapped = torch.load(checkpoint_path, "cpu", weights_only=True, mmap=True)
        # What outlives the loading is copied, since the next save replaces the file.
        large = {key: mapped.pop(key) for key in ("state_dict", "optimizer_states")}
        return copy.deepcopy(mapped) | large

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Shards the state first, since loading would move all of it to this rank's GPU."""
        states = map(_sharded_state, self.optimizers, checkpoint["optimizer_states"])
        super().load_optimizer_state_dict({"optimizer_states": list(states)})


def with_whole_weights(strategy: Strategy, function: Callable[[], Any]) -> Any:
    """Calls a hook so that it can run the network, or change its weights, under fsdp too."""
    if not isinstance(strategy, ShardedStrategy):
        return function()
    objective: Any = strategy.objective
    results, has_gradients = [], torch.is_grad_enabled()

    def call() -> None:
        with torch.set_grad_enabled(has_gradients):
            results.append(function())
        for slot, shard in strategy.root_shards.items():
            if not isinstance(whole := getattr(*slot), DTensor):  # `state_dict` would reshard
                shard.copy_(_shard_like(shard, whole))

    with torch.no_grad():
        objective.run_gathered(call)
    objective.reshard()
    return results[0]


class Sharded(Ranks):
    def __init__(self, objective: Objective, group: Group, strategy: ShardedStrategy) -> None:
        super().__init__(objective, group, strategy)
        self.usage = strategy.usage
        self.meet_before(strategy.units, "sharded layer")

    def run(self, call: Call, micro_batches: list[MicroBatch], training: bool) -> list[Output]:
        outputs = super().run(call, micro_batches, training)
        if isinstance(self.objective, FSDPModule) and not torch.is_grad_enabled():
            self.objective.reshard()  # or its parameters stay gathered until a backward pass
        return outputs

    def before_backward(self, loss: Tensor, counts: bool) -> Tensor:
        if not (loss.requires_grad or counts):
            raise InputError(
                "fsdp needs a backward pass on every rank. Where there is nothing to count, "
                "return prediction.sum() * 0 in place of a constant."
            )
        return super().before_backward(loss, counts)


@contextlib.contextmanager
def _only_shards_on_the_device(
    objective: nn.Module, values: Callable[[Tensor], Tensor]
) -> Iterator[None]:
    """Hides the weights from `fully_shard`, which would move whole ones to the GPU to cut them."""
    weights = {slot: getattr(*slot) for slot in _unsharded_slots(objective)}
    _replace_parameters(weights, lambda slot: weights[slot].to("meta"))
    yield
    _replace_parameters(weights, lambda slot: _shard_like(getattr(*slot), values(weights[slot])))


def _replace_parameters(slots: Iterable[Slot], make_values: Callable[[Slot], Tensor]) -> None:
    """Puts a new parameter in each slot. Tied weights stay tied."""
    new: dict[Tensor, nn.Parameter] = {}
    for slot in slots:
        if (old := getattr(*slot)) not in new:
            new[old] = nn.Parameter(make_values(slot).detach(), old.requires_grad)
        setattr(*slot, new[old])


def _sharded_state(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    parameters = [weight for group in optimizer.param_groups for weight in group["params"]]
    state = dict(saved["state"])
    for number, weight in zip(numbers, parameters, strict=False):  # loading reports a mismatch
        if number in state:
            state[number] = {key: _shard_like(weight, item) for key, item in state[number].items()}
    return saved | {"state": state}


def _shard_like(weight: Tensor, value: Any) -> Any:
    """Copies this rank's rows of a value with the sharded weight's shape, or else all of it."""
    if not (isinstance(weight, DTensor) and getattr(value, "shape", ()) == weight.shape):
        return copy.deepcopy(value)
    mesh = weight.device_mesh
    count = math.ceil(len(value) / mesh.size())
    rows = value.detach()[count * mesh.get_local_rank() :][:count]
    own = rows.to(mesh.device_type, copy=True, memory_format=torch.contiguous_format)
    return DTensor.from_local(
        own, mesh, weight.placements, shape=weight.shape, stride=weight.stride()
    )


def _unsharded_slots(unit: nn.Module) -> list[Slot]:
    return [
        (layer, name)
        for layer in unit.modules()
        for name, parameter in layer.named_parameters(recurse=False, remove_duplicate=False)
        if not isinstance(parameter, DTensor)
    ]
