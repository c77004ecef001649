"""Builds the strategy that the config names: one of Lightning's, or our dp or fsdp."""

import math
from datetime import timedelta

import torch.distributed as dist
from lightning.pytorch import strategies
from torch.nn.parallel import DistributedDataParallel

from ....failures import InputError, suggest
from ...config import Config, build
from ...config.schema import TrainerConfig
from ..devices.group import Group
from ..devices.layout import Layout
from ..step.objective import Objective
from .data_parallel import DataParallelStrategy, Replicas
from .ddp import DDP
from .parallelism import Parallelism
from .ranks import Ranks
from .sharded import Sharded, ShardedStrategy
from .sync_batchnorm import synchronise_layers


def choose_strategy(
    settings: TrainerConfig, layout: Layout, objective: Objective
) -> strategies.Strategy | str:
    if isinstance(settings.strategy, dict):
        if settings.strategy.get("static_graph") and len(objective.phases()) > 1:
            raise InputError("static_graph does not work with several phases: leave it out.")
        return build(settings.strategy, "trainer.strategy")
    match layout.strategy:
        case "single":
            return strategies.SingleDeviceStrategy(layout.device)
        case "dp" if settings.compile:
            raise InputError("trainer.compile does not work with dp: use ddp.")
        case "dp":
            return DataParallelStrategy()
        case "ddp" | "ddp_spawn":
            return strategies.DDPStrategy()
        case "fsdp" if settings.precision == "16-mixed":
            raise InputError("fsdp does not work with 16-mixed precision: use bf16-mixed.")
        case "fsdp":
            return ShardedStrategy(objective, settings.shard)
        case name if name in strategies.StrategyRegistry:
            return name
    hint = suggest(layout.strategy, ["auto", "single", "dp", "ddp", "ddp_spawn", "fsdp"])
    raise InputError(f"trainer.strategy cannot be {layout.strategy}. {hint}")


def parallelism_of(
    strategy: strategies.Strategy, objective: Objective, group: Group, config: Config
) -> Parallelism:
    """Call it after the strategy has wrapped or sharded the objective."""
    fixed_split = config.micro_batch_size is not None
    parallelism: Parallelism
    if isinstance(strategy, DataParallelStrategy):
        parallelism = Replicas(objective, group)
    elif isinstance(strategy, ShardedStrategy):
        parallelism = Sharded(objective, group, strategy)
    elif isinstance(strategy.model, DistributedDataParallel):
        parallelism = DDP(objective, group, strategy, fixed_split)
    elif group.size > 1:
        parallelism = Ranks(objective, group, strategy)
    else:
        return Parallelism(objective, group)
    if not fixed_split and (group.size > 1 or isinstance(parallelism, Replicas)):
        synchronise_layers(objective, parallelism.lockstep, bool(config.trainer.sync_batchnorm))
    return parallelism


def timeout_and_backend(settings: TrainerConfig, layout: Layout) -> tuple[int, str | None]:
    """Returns the process group's timeout in seconds, and its backend if one is set.

    A strategy block can set both. They are read here because the group is made before the strategy.
    """
    block = settings.strategy if isinstance(settings.strategy, dict) else {}
    seconds, backend = settings.timeout, block.get("process_group_backend")
    if (timeout := block.get("timeout")) is not None:
        if isinstance(timeout, dict):
            timeout = build(timeout, "trainer.strategy.timeout")
        if not isinstance(timeout, timedelta) or timeout <= timedelta(0):
            raise InputError(
                "trainer.strategy.timeout must be a block for a positive datetime.timedelta. "
                "trainer.timeout takes plain seconds."
            )
        seconds = math.ceil(timeout.total_seconds())
    if backend is not None:
        needs_gpus = "nccl" in str(backend) and layout.accelerator == "cpu"
        names = [part.rpartition(":")[2] for part in str(backend).split(",")]  # cpu:gloo,cuda:nccl
        if needs_gpus or not all(
            name == "nccl" or dist.is_backend_available(name) for name in names
        ):
            raise InputError(
                f"trainer.strategy.process_group_backend cannot be {backend} in this "
                f"run on {layout.accelerator}. Leave it out."
            )
    return seconds, backend
