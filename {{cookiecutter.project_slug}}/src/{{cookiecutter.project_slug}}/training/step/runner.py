"""Runs one forward and backward pass, under the strategy (DDP, FSDP, DataParallel) and autocast."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ...errors import InputError
from ...objective import Objective
from ..devices.data_parallel import DataParallelStrategy
from ..devices.ddp import GradientSync
from ..devices.group import Group
from ..devices.sharded import ShardedStrategy
from ..devices.sync_batchnorm import ignore_stand_ins
from ..devices.usage import ParameterUsage
from ..loading.batches import MicroBatch
from ..loading.loader import Batch
from ..seeding import seed_all
from .buffers import broadcast_buffers, scratch_buffers
from .calling import Output, call_objective
from .graphs import discard_nan_gradients
from .whole_batch import WholeBatch, install_hooks, wants_whole_batch


class Runner:
    """Create it after the strategy has wrapped or sharded the objective."""

    def __init__(
        self, module: LightningModule, objective: Objective, group: Group, fixed_split: bool
    ) -> None:
        self.module, self.objective, self.group = module, objective, group
        self.fixed_split = fixed_split  # whether the config sets micro_batch_size
        self.strategy = module.trainer.strategy
        self.precision = module.trainer.precision_plugin
        self.on_cuda = self.strategy.root_device.type == "cuda"
        self.first_phase = next(iter(objective.phases()))
        self.needs_whole_batch = wants_whole_batch(objective)
        install_hooks(objective)
        self.mark_stand_in = ignore_stand_ins(objective)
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
                    with scratch_buffers(self.objective):
                        self._call(micro_batches, phase, whole_batch)
        return whole_batch

    def evaluate(
        self, micro_batches: list[MicroBatch], phase: str, whole_batch: WholeBatch
    ) -> list[Output]:
        """Runs a forward pass alone, for validation."""
        outputs: list[Output] = []
        self._through_wrapper(lambda: outputs.extend(self._call(micro_batches, phase, whole_batch)))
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

        loss = self._through_wrapper(forward)
        if loss.requires_grad or any(micro_batch.weight for micro_batch in micro_batches):
            loss = self.precision.pre_backward(loss, self.module)
            self.precision.backward(loss, self.module, None)
            self.precision.post_backward(loss, self.module)
        elif isinstance(self.strategy, ShardedStrategy):
            raise InputError(
                "fsdp needs a backward pass on every rank. Where there is nothing to count, "
                "return prediction.sum() * 0 in place of a constant."
            )
        return outputs

    def gradient_sync(self, last: bool) -> contextlib.AbstractContextManager:
        """DDP all-reduces once, in the last pass. FSDP reduces in each, which saves memory."""
        return self.ddp.one_pass(last) if self.ddp else contextlib.nullcontext()

    def finish_gradients(self, batch: Batch, phase: str) -> None:
        """Drops unused gradients, broadcasts buffers and reseeds, to match a run on one device."""
        if self.usage:
            self.usage.drop_unused_gradients(list(self.objective.parameters()), self.group)
        if self.group.size > 1 and (self.fixed_split or not self.ddp):
            # FSDP broadcasts none, and DDP's own broadcast would go to scratch buffers.
            broadcast_buffers(self.objective)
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
        seed_all(*micro_batches[0].seed, *seed_suffix, cuda=self.on_cuda)
        self.mark_stand_in(micro_batches[0].stand_in)
        call = partial(call_objective, phase=phase, whole_batch=whole_batch)
        with self.precision.forward_context():
            if isinstance(self.strategy, DataParallelStrategy):
                seeds = [(*micro_batch.seed, *seed_suffix) for micro_batch in micro_batches]
                return self.strategy.run(self.objective, call, micro_batches, seeds)
            output = call(self.objective, micro_batches[0])
        if isinstance(self.strategy, ShardedStrategy) and not torch.is_grad_enabled():
            self.strategy.reshard()
        return [output]
