"""One training step: forward and backward on each micro-batch, then the optimizer step."""

import contextlib
from collections.abc import Iterator
from functools import partial

from lightning.pytorch import LightningModule
from torch import Tensor
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..loading.batches import Batch, MicroBatch
from ..randomness.seeding import seed_all
from ..step.buffers import scratch_state
from ..step.calling import weigh
from ..step.graphs import discard_nan_gradients
from ..step.means import Means
from ..step.optimizers import Phase
from ..step.whole_batch import WholeBatch
from ..strategies.runner import Runner


class _NothingToUnscale(Exception):
    """No parameter has a gradient, which the gradient scaler of 16-mixed takes for an error."""


class OptimizerStep:
    """Trains on a batch, however it is split.

    The batch's mean loss is the sum of its micro-batches' means, each weighted by its share of
    the samples or tokens. So their gradients add up to those of the whole batch.
    """

    def __init__(self, module: LightningModule, runner: Runner, fixed_split: bool) -> None:
        self.module, self.runner, self.fixed_split = module, runner, fixed_split
        self.parallelism, self.precision = runner.parallelism, runner.precision
        self.group = runner.group
        self.losses: dict[str, Means] = {}  # this process's terms in the latest step, by phase

    def __call__(self, batch: Batch, phases: list[Phase]) -> None:
        """Trains every phase on the batch."""
        weigh(self.runner.objective, batch.micro_batches, batch.total, self.group)
        for phase in phases:
            compute_gradients = partial(self._compute_gradients, batch, phase)
            with _frozen(phase.other_parameters):
                try:  # calls the function, unscales and clips the gradients, and steps
                    self.module.trainer.strategy.optimizer_step(phase.optimizer, compute_gradients)
                except _NothingToUnscale:
                    phase.optimizer.step()  # as in float32, where it leaves such parameters alone
            if phase.scheduler and not isinstance(phase.scheduler, ReduceLROnPlateau):
                phase.scheduler.step()

    def _compute_gradients(self, batch: Batch, phase: Phase) -> Tensor:
        phase.optimizer.zero_grad()
        self.losses[phase.name] = terms = Means()
        whole_batch = self.runner.gather_whole_batch(batch, phase.name, training=True)

        # A pass runs one micro-batch on each device. Gradients accumulate over the passes.
        # With micro_batch_size set, only micro-batch 0 updates the buffers. It runs last, so that
        # every micro-batch starts from the same buffers, as it would on a device of its own.
        passes = batch.passes[::-1] if self.fixed_split else batch.passes
        for micro_batches in passes:
            last = micro_batches is passes[-1]
            with (
                self.parallelism.gradient_sync(last),
                scratch_state(self.runner.objective, enabled=self.fixed_split and not last),
                self.runner.in_lockstep(micro_batches, training=True),
            ):
                self._forward_and_backward(micro_batches, phase.name, whole_batch, terms)

        self.parallelism.finish_gradients()
        if self.group.size > 1 or self.fixed_split:  # an optimizer may draw noise, as SGLD does
            seed_all(*batch.seed, "optimizer", phase.name, cuda=self.runner.on_cuda)
        if getattr(self.precision, "scaler", None) and not _has_gradients(phase.optimizer):
            raise _NothingToUnscale
        loss = terms.total("loss")
        # LBFGS's line search reads this loss, so all-reduce it to keep the ranks in step.
        return self.group.sum(loss.cpu()) if isinstance(phase.optimizer, LBFGS) else loss

    def _forward_and_backward(
        self, micro_batches: list[MicroBatch], phase: str, whole_batch: WholeBatch, terms: Means
    ) -> None:
        """Adds the pass's weighted gradients to the parameters, and its loss terms to `terms`."""

        def forward() -> Tensor:
            losses = []
            for output in self.runner.forward(micro_batches, phase, whole_batch, training=True):
                weight = output.micro_batch.weight
                terms.add(output.terms, weight)
                if not weight:
                    discard_nan_gradients(output.loss)
                # DDP and FSDP average over the ranks, but the weighted gradients must add up.
                scale = weight * self.group.size
                losses.append(output.loss if scale == 1 else output.loss * scale)
            return sum(losses[1:], start=losses[0])

        counts = any(micro_batch.weight for micro_batch in micro_batches)
        loss = self.parallelism.before_backward(self.parallelism.through_wrapper(forward), counts)
        if loss.requires_grad or counts:
            loss = self.precision.pre_backward(loss, self.module)
            self.precision.backward(loss, self.module, None)
            self.precision.post_backward(loss, self.module)


def _has_gradients(optimizer: Optimizer) -> bool:
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    return any(weight.grad is not None for weight in weights)


@contextlib.contextmanager
def _frozen(parameters: list[Tensor]) -> Iterator[None]:
    """Freezes the parameters of the other phases, so that they get no gradients from this one."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)
