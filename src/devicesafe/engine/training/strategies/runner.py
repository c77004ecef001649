"""Runs one forward and backward pass, under the strategy (DDP, FSDP, DataParallel) and autocast."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ....failures import InputError
from ...config import Config
from ..devices.group import Group
from ..loading.batches import MicroBatch
from ..loading.loader import Batch
from ..randomness.generators import find_generators, reseed
from ..randomness.seeding import seed_all, seed_replica
from ..step.buffers import broadcast_state, scratch_state
from ..step.calling import Output, call_objective
from ..step.graphs import discard_nan_gradients
from ..step.objective import Objective
from ..step.whole_batch import WholeBatch, install_hooks, whole_batch_losses
from .data_parallel import DataParallelStrategy
from .ddp import GradientSync
from .lockstep import RankLockstep
from .meetings import keep_in_lockstep
from .sharded import ShardedStrategy
from .usage import ParameterUsage


class Runner:
    """Create it after the strategy has wrapped or sharded the objective."""

    def __init__(
        self, module: LightningModule, objective: Objective, group: Group, config: Config
    ) -> None:
        self.module, self.objective, self.group = module, objective, group
        self.fixed_split = config.micro_batch_size is not None
        self.strategy = module.trainer.strategy
        self.precision = module.trainer.precision_plugin
        self.on_cuda = self.strategy.root_device.type == "cuda"
        self.first_phase = next(iter(objective.phases()))
        self.needs_whole_batch = bool(whole_batch_losses(objective))
        install_hooks(objective)
        self.generators = [] if config.has_first_rules else find_generators(objective)
        self.lockstep = keep_in_lockstep(objective, self.strategy, group, config)
        self.ddp: GradientSync | None = None
        self.usage: ParameterUsage | None = None
        if isinstance(self.strategy.model, DistributedDataParallel):
            self.ddp = GradientSync(self.strategy.model)
            self.usage = self.ddp.usage
        elif isinstance(self.strategy, DataParallelStrategy | ShardedStrategy):
            self.usage = self.strategy.usage

    def gather_whole_batch(self, batch: Batch, phase: str) -> WholeBatch:
        """Runs the micro-batches without gradients, if a `whole_batch` loss needs their outputs."""
        whole_batch = WholeBatch(batch.total, self.group)
        if self.needs_whole_batch and len(batch.micro_batches) > 1:
            with torch.no_grad(), whole_batch.collecting():
                for micro_batches in batch.passes:
                    with scratch_state(self.objective), self._in_lockstep(micro_batches):
                        self._call(micro_batches, phase, whole_batch)
        return whole_batch

    def evaluate(
        self, micro_batches: list[MicroBatch], phase: str, whole_batch: WholeBatch
    ) -> list[Output]:
        """Runs a forward pass alone, for validation."""
        outputs: list[Output] = []
        call = partial(self._call, micro_batches, phase, whole_batch)
        with self._in_lockstep(micro_batches):
            self._through_wrapper(lambda: outputs.extend(call()))
        return outputs

    def forward_and_backward(
        self, micro_batches: list[MicroBatch], phase: str, whole_batch: WholeBatch
    ) -> list[Output]:
        """Adds the pass's weighted gradients to the parameters."""
        outputs: list[Output] = []

        def forward() -> Tensor:
            losses = []
            for output in self._call(micro_batches, phase, whole_batch):
                outputs.append(output.without_graph())
                if not output.micro_batch.weight:
                    discard_nan_gradients(output.loss)
                # DDP and FSDP average over the ranks, but the weighted gradients must add up.
                scale = output.micro_batch.weight * self.group.size
                losses.append(output.loss if scale == 1 else output.loss * scale)
            return sum(losses[1:], start=losses[0])

        with self._in_lockstep(micro_batches):  # checkpointing runs layers in the backward pass
            loss = self._through_wrapper(forward)
            self._backward(loss, counts=any(micro_batch.weight for micro_batch in micro_batches))
        return outputs

    def _backward(self, loss: Tensor, counts: bool) -> None:
        if not (loss.requires_grad or counts) and isinstance(self.strategy, ShardedStrategy):
            raise InputError(
                "fsdp needs a backward pass on every rank. Where there is nothing to count, "
                "return prediction.sum() * 0 in place of a constant."
            )
        if isinstance(self.lockstep, RankLockstep):
            loss = self.lockstep.tie_sums_to(loss)
        if loss.requires_grad or counts:
            loss = self.precision.pre_backward(loss, self.module)
            self.precision.backward(loss, self.module, None)
            self.precision.post_backward(loss, self.module)

    def _in_lockstep(self, micro_batches: list[MicroBatch]) -> contextlib.AbstractContextManager:
        """BatchNorm normalises over a training pass. In validation, each micro-batch is alone."""
        several = self.group.size > 1 or len(micro_batches) > 1
        return self.lockstep.one_pass(several and self.module.training, micro_batches[0].stand_in)

    def gradient_sync(self, last: bool) -> contextlib.AbstractContextManager:
        """DDP all-reduces once, in the last pass. FSDP reduces in each, which saves memory."""
        return self.ddp.one_pass(last) if self.ddp else contextlib.nullcontext()

    def finish_gradients(self, batch: Batch, phase: str) -> None:
        """Drops unused gradients, broadcasts buffers and reseeds, to match a run on one device."""
        if self.usage:
            self.usage.drop_unused_gradients(list(self.objective.parameters()), self.group)
        if self.group.size > 1 and (self.fixed_split or not self.ddp):
            # FSDP broadcasts none, and DDP's own broadcast would go to scratch buffers.
            broadcast_state(self.objective, self.group, self.strategy.root_device)
        if self.group.size > 1 or self.fixed_split:  # an optimizer may draw noise, as SGLD does
            seed_all(*batch.seed, "optimizer", phase, cuda=self.on_cuda)

    def _through_wrapper(self, forward: Callable[[], Any]) -> Any:
        """Calls `forward` inside DDP, which prepares the all-reduce and broadcasts buffers."""
        assert self.strategy.model is not None
        return self.strategy.model(forward)

    def _call(
        self, micro_batches: list[MicroBatch], phase: str, whole_batch: WholeBatch
    ) -> list[Output]:
        """Seeds the generators, and calls the objective on each micro-batch of a pass."""
        seed_suffix = () if phase == self.first_phase else (phase,)

        def seed_host(micro_batch: MicroBatch) -> None:
            seed_all(*micro_batch.seed, *seed_suffix, cuda=self.on_cuda)
            reseed(self.generators, *micro_batch.seed, *seed_suffix)

        def seed_own_gpu(micro_batch: MicroBatch) -> None:
            seed_replica(*micro_batch.seed, *seed_suffix)

        seed_host(micro_batches[0])
        call = partial(call_objective, phase=phase, whole_batch=whole_batch)
        with self.precision.forward_context():
            if isinstance(self.strategy, DataParallelStrategy):
                # Threads share the CPU's generators. So in validation, the replicas take turns.
                training = self.module.training
                seed = seed_own_gpu if training else seed_host
                return self.strategy.run(self.objective, call, micro_batches, seed, training)
            output = call(self.objective, micro_batches[0])
        self.lockstep.end_forward()
        if isinstance(self.strategy, ShardedStrategy) and not torch.is_grad_enabled():
            self.strategy.reshard()
        return [output]
