"""The strategies that Lightning lacks, and the choice among all of them."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import strategies
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils._pytree import tree_map_only

from ..config import build
from ..config.schema import TrainerConfig
from ..errors import InputError, suggest
from .layout import Layout


def choose_strategy(settings: TrainerConfig, layout: Layout) -> strategies.Strategy | str:
    if isinstance(settings.strategy, dict):
        return build(settings.strategy, "trainer.strategy")
    match layout.strategy:
        case "single":
            return strategies.SingleDeviceStrategy(layout.device)
        case "dp" if settings.compile:
            raise InputError("trainer.compile does not work with dp: use ddp.")
        case "dp":
            return DataParallelStrategy(layout.devices)
        case "ddp" | "ddp_spawn":
            # DDP regroups gradients after its first step. From three ranks on that changes the
            # order of their sum, and so a resumed run's last bits. This flag keeps the groups.
            return strategies.DDPStrategy(find_unused_parameters=layout.processes > 2)
        case "fsdp" if settings.precision == "16-mixed":
            raise InputError("fsdp does not work with 16-mixed precision: use bf16-mixed.")
        case "fsdp":
            return ShardedStrategy(settings.shard)
        case name if name in strategies.StrategyRegistry:
            return name
    hint = suggest(layout.strategy, ["auto", "single", "dp", "ddp", "ddp_spawn", "fsdp"])
    raise InputError(f"trainer.strategy cannot be {layout.strategy}. {hint}")


class DataParallelStrategy(strategies.SingleDeviceStrategy):
    """To Lightning this is one GPU. The LightningModule runs its objective through `run`."""

    def __init__(self, devices: int) -> None:
        super().__init__("cuda:0")
        self.device_ids = list(range(devices))

    def run(self, module: nn.Module, *args: Any) -> Any:
        replica = _KeepAutocast(module, torch.get_autocast_dtype("cuda"))
        return nn.parallel.data_parallel(replica, args, self.device_ids)


class _KeepAutocast(nn.Module):
    """Replica threads inherit whether autocast is on, but not its dtype."""

    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.module, self.dtype = module, dtype

    def forward(self, *args: Any) -> Any:
        with torch.autocast("cuda", self.dtype, enabled=torch.is_autocast_enabled("cuda")):
            return self.module(*args)


class ShardedStrategy(strategies.DDPStrategy):
    """FSDP2, with the same whole checkpoints as every other strategy."""

    def __init__(self, layers: list[str]) -> None:
        super().__init__()
        self.layers = layers

    def configure_ddp(self) -> None:
        world: Any = torch.distributed.group.WORLD  # a new group would forget our timeout
        mesh = DeviceMesh.from_group(world, self.root_device.type)
        module: Any = self.lightning_module
        for layer in reversed(list(module.model.modules())[1:]):
            if type(layer).__name__ in self.layers:
                fully_shard(layer, mesh=mesh)
        for part in (module.model, module.loss):
            if list(part.parameters()):
                fully_shard(part, mesh=mesh)

    def on_validation_start(self) -> None:
        """As DDP does, so that the scores are those of the buffers that get saved."""
        module: Any = self.lightning_module
        for buffer in module.buffers():
            torch.distributed.broadcast(buffer, 0)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return _whole(super().lightning_module_state_dict())

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
        return _whole(super().optimizer_state(optimizer))

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        super().load_optimizer_state_dict(checkpoint)
        for weight, state in self.optimizers[0].state.items():
            for name, value in state.items():
                if isinstance(weight, DTensor) and getattr(value, "shape", None) == weight.shape:
                    state[name] = distribute_tensor(value, weight.device_mesh, weight.placements)


def _whole(state: Any) -> Any:
    return tree_map_only(DTensor, lambda shard: shard.full_tensor().cpu(), state)
