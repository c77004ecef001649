"""Controls DDP's gradient all-reduce: once per step, even if some parameters were not used.

DDP waits for a gradient for every parameter. So after a step's last backward pass, each missing one
is given as zeros. Unlike `find_unused_parameters`, this works with reentrant checkpointing.
"""

import contextlib
from collections.abc import Iterator

import torch
from lightning.pytorch.strategies import Strategy
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ....failures import InputError
from ..devices.group import Group
from ..step.objective import Objective
from .ranks import Ranks
from .usage import ParameterUsage


class DDP(Ranks):
    usage: ParameterUsage

    def __init__(
        self, objective: Objective, group: Group, strategy: Strategy, fixed_split: bool
    ) -> None:
        super().__init__(objective, group, strategy)
        wrapper = strategy.model
        assert isinstance(wrapper, DistributedDataParallel)
        self.wrapper, self.usage = wrapper, ParameterUsage()
        self.broadcasts_state &= fixed_split  # DDP's own broadcast then goes to scratch buffers
        self.parameters = [weight for weight in wrapper.parameters() if weight.requires_grad]
        self.frozen = {n: w for n, w in wrapper.module.named_parameters() if not w.requires_grad}
        embeddings = (m for m in wrapper.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        self.sparse = {layer.weight for layer in embeddings if layer.sparse}
        # With either option of a strategy block, DDP looks for unused parameters itself.
        self.adds_zeros = not (wrapper.find_unused_parameters or wrapper.static_graph)
        if self.adds_zeros:
            self._settle_buckets()

    @contextlib.contextmanager
    def gradient_sync(self, last: bool) -> Iterator[None]:
        """Only the last pass all-reduces. FSDP reduces in each, which saves memory."""
        for name, weight in self.frozen.items():
            if weight.requires_grad:
                raise InputError(
                    f"{name} was frozen when training began, so DDP does not average its gradient. "
                    "Freeze it later, in a callback's on_train_batch_start."
                )
        for weight in self.parameters:
            self.usage.watch(weight, weight)
        with contextlib.nullcontext() if last else self.wrapper.no_sync():
            yield
        reached = self.usage.end_pass()
        if last and self.adds_zeros:
            self._add_zero_gradients([w for w in self.parameters if w not in reached])

    def _settle_buckets(self) -> None:
        """Runs an empty backward pass, since DDP regroups its buckets after the first one.

        Otherwise the first step of a resumed run would sum its gradients in another order than
        the uninterrupted run, and from three ranks on that changes their last bits.
        """
        self.wrapper(lambda: None)
        for weight in reversed(self.parameters):
            self._add_zero_gradients([weight])
        self.wrapper.zero_grad()

    def _add_zero_gradients(self, parameters: list[Tensor]) -> None:
        """Backpropagates zeros into the parameters, which tells DDP that they are ready."""
        frozen = [weight for weight in parameters if not weight.requires_grad]  # for another phase
        for weight in frozen:
            weight.requires_grad_(True)
        if parameters:
            torch.autograd.backward(parameters, [self._zeros_for(weight) for weight in parameters])
        for weight in frozen:
            weight.requires_grad_(False)

    def _zeros_for(self, weight: Tensor) -> Tensor:
        zeros = torch.zeros_like(weight)
        return zeros.to_sparse(1) if weight in self.sparse else zeros
