"""One training step: forward and backward on each micro-batch, then the optimizer step."""

import contextlib
from collections.abc import Iterator
from functools import partial

from torch import Tensor
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..loading.loader import Batch
from ..step.buffers import scratch_state
from ..step.calling import weigh
from ..step.means import Means
from ..step.optimizers import Phase
from ..strategies.runner import Runner


class _NothingToUnscale(Exception):
    """No parameter has a gradient, which the gradient scaler of 16-mixed takes for an error."""


def optimizer_step(runner: Runner, phases: list[Phase], batch: Batch) -> dict[str, Means]:
    """Trains every phase on the batch, and returns this process's loss terms by phase.

    The batch's mean loss is the sum of its micro-batches' means, each weighted by its share of
    the samples or tokens. So their gradients add up to those of the whole batch.
    """
    weigh(runner.objective, batch.micro_batches, batch.total, runner.group)
    losses: dict[str, Means] = {}

    def compute_gradients(phase: Phase) -> Tensor:
        phase.optimizer.zero_grad()
        losses[phase.name] = terms = Means()
        whole_batch = runner.gather_whole_batch(batch, phase.name)

        # A pass runs one micro-batch on each device. Gradients accumulate over the passes.
        # With micro_batch_size set, only micro-batch 0 updates the buffers. It runs last, so that
        # every micro-batch starts from the same buffers, as it would on a device of its own.
        passes = batch.passes[::-1] if runner.fixed_split else batch.passes
        for micro_batches in passes:
            last = micro_batches is passes[-1]
            with (
                runner.gradient_sync(last),
                scratch_state(runner.objective, enabled=runner.fixed_split and not last),
            ):
                outputs = runner.forward_and_backward(micro_batches, phase.name, whole_batch)
            for output in outputs:
                terms.add(output.terms, output.micro_batch.weight)

        runner.finish_gradients(batch, phase.name)
        if getattr(runner.precision, "scaler", None) and not _has_gradients(phase.optimizer):
            raise _NothingToUnscale
        loss = terms.total("loss")
        # LBFGS's line search reads this loss, so all-reduce it to keep the ranks in step.
        return runner.group.sum(loss.cpu()) if isinstance(phase.optimizer, LBFGS) else loss

    for phase in phases:
        with _frozen(phase.other_parameters):
            try:
                # Calls the function, unscales and clips the gradients, and steps the optimizer.
                runner.strategy.optimizer_step(phase.optimizer, partial(compute_gradients, phase))
            except _NothingToUnscale:
                phase.optimizer.step()  # as in float32, where it leaves such parameters alone
        if phase.scheduler and not isinstance(phase.scheduler, ReduceLROnPlateau):
            phase.scheduler.step()
    return losses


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
