"""The one way in which the objective is run: for training, for validation and for trial runs."""

import contextlib
from typing import Any

import torch
from lightning.pytorch.plugins import Precision
from torch import nn

from ..loading.batches import Batch, MicroBatch
from ..randomness.generators import reseed
from ..randomness.seeding import seed_all, seed_replica
from ..step.buffers import scratch_state
from ..step.calling import Output, call_objective
from ..step.whole_batch import WholeBatch, install_hooks
from .parallelism import Parallelism


class Runner:
    """Runs the objective's passes: seeded, under autocast, and on this process's devices.

    `generators` are the objective's own. Closing it takes its hooks off the objective.
    """

    def __init__(
        self,
        parallelism: Parallelism,
        precision: Precision,
        device: torch.device,
        generators: list[Any],
    ) -> None:
        self.parallelism, self.precision, self.generators = parallelism, precision, generators
        self.objective, self.group = parallelism.objective, parallelism.group
        self.on_cuda = device.type == "cuda"
        self.first_phase = next(iter(self.objective.phases()))
        self.whole_batch_hooks = install_hooks(self.objective)

    def close(self) -> None:
        for hook in self.whole_batch_hooks:
            hook.remove()

    def gather_whole_batch(self, batch: Batch, phase: str, training: bool = False) -> WholeBatch:
        """Runs the micro-batches without gradients, if a `whole_batch` loss needs their outputs."""
        whole_batch = WholeBatch(batch.total, self.group)
        if self.whole_batch_hooks and len(batch.micro_batches) > 1:
            with torch.no_grad(), whole_batch.collecting():
                for micro_batches in batch.passes:
                    with scratch_state(self.objective), self.in_lockstep(micro_batches, training):
                        self.forward(micro_batches, phase, whole_batch, training)
        return whole_batch

    def evaluate(
        self, micro_batches: list[MicroBatch], phase: str, whole_batch: WholeBatch
    ) -> list[Output]:
        """Runs a forward pass alone."""
        outputs: list[Output] = []
        with self.in_lockstep(micro_batches, training=False):
            self.parallelism.through_wrapper(
                lambda: outputs.extend(self.forward(micro_batches, phase, whole_batch, False))
            )
        return outputs

    def in_lockstep(
        self, micro_batches: list[MicroBatch], training: bool
    ) -> contextlib.AbstractContextManager:
        """BatchNorm normalises over a training pass. In validation, each micro-batch is alone."""
        several = self.group.size > 1 or len(micro_batches) > 1
        return self.parallelism.lockstep.one_pass(several and training, micro_batches[0].stand_in)

    def forward(
        self, micro_batches: list[MicroBatch], phase: str, whole_batch: WholeBatch, training: bool
    ) -> list[Output]:
        """Seeds the generators, and calls the objective on each micro-batch of a pass."""
        suffix = () if phase == self.first_phase else (phase,)
        in_threads = training and len(micro_batches) > 1  # which share all but their GPU's

        def seed(micro_batch: MicroBatch) -> None:
            seed_all(*micro_batch.seed, *suffix, cuda=self.on_cuda)
            reseed(self.generators, *micro_batch.seed, *suffix)

        def call(objective: nn.Module, micro_batch: MicroBatch) -> Output:
            if in_threads:
                seed_replica(*micro_batch.seed, *suffix)
            else:
                seed(micro_batch)
            return call_objective(objective, micro_batch, phase, whole_batch)

        if in_threads:
            seed(micro_batches[0])
        with self.precision.forward_context():
            return self.parallelism.run(call, micro_batches, training)
