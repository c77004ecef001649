"""Picks the layers at which the devices of a pass must meet."""

from lightning.pytorch.strategies import Strategy
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from ...config import Config
from ..devices.group import Group
from ..step.whole_batch import whole_batch_losses
from .data_parallel import DataParallelStrategy
from .lockstep import Lockstep, RankLockstep
from .sharded import ShardedStrategy
from .sync_batchnorm import SharedBatchNorm, synchronise


def keep_in_lockstep(
    objective: nn.Module, strategy: Strategy, group: Group, config: Config
) -> Lockstep:
    """Synchronises BatchNorm, and guards the other layers that run a collective."""
    layers, losses = dict(objective.named_modules()), whole_batch_losses(objective)
    lockstep: Lockstep
    if isinstance(strategy, DataParallelStrategy):
        lockstep = strategy.lockstep
    elif group.size > 1:
        lockstep = ranks = RankLockstep(group)
        units = strategy.units if isinstance(strategy, ShardedStrategy) else set()
        for name, layer in layers.items():
            if layer in units:
                ranks.meet_before(layer, f"the sharded layer `{name}`")
            elif layer in losses:
                ranks.meet_before(layer, f"the whole-batch loss `{name}`")
    else:
        return Lockstep()
    if config.micro_batch_size is None:
        kind = _BatchNorm if config.trainer.sync_batchnorm else SharedBatchNorm
        has_whole_batch = {layer for loss in losses for layer in loss.modules()}
        for name, layer in layers.items():
            if isinstance(layer, kind) and layer not in has_whole_batch:
                synchronise(layer, name, lockstep)
    return lockstep
