"""The choice among Lightning's strategies and our own two."""

from lightning.pytorch import strategies

from ...config import build
from ...config.schema import TrainerConfig
from ...errors import InputError, suggest
from ...objective import Objective
from .data_parallel import DataParallelStrategy
from .layout import Layout
from .sharded import ShardedStrategy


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
