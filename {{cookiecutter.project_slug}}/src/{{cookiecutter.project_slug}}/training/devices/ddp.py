"""Lets DDP all-reduce when a backward pass does not reach every parameter.

DDP waits for a gradient for each one. So after the last pass, each that is still missing gets a
gradient of zero. Unlike `find_unused_parameters`, this works with reentrant checkpointing.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ...errors import InputError
from .usage import ParameterUsage


class GradientSync:
    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self.wrapper, self.usage = wrapper, ParameterUsage()
        self.parameters = [weight for weight in wrapper.parameters() if weight.requires_grad]
        self.frozen = {n: w for n, w in wrapper.module.named_parameters() if not w.requires_grad}
        embeddings = (m for m in wrapper.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        self.sparse = {layer.weight for layer in embeddings if layer.sparse}
        # With either option of a strategy block, DDP looks for unused parameters itself.
        self.fills_in = not (wrapper.find_unused_parameters or wrapper.static_graph)
        if self.fills_in:
            self._settle_buckets()

    @contextlib.contextmanager
    def one_pass(self, last: bool) -> Iterator[None]:
        """Surrounds a forward and backward pass. Only a step's last one all-reduces."""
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
        if last and self.fills_in:
            self._add_zero_gradients([w for w in self.parameters if w not in reached])

    def _settle_buckets(self) -> None:
        """DDP regroups its buckets after its first backward pass, so give it one now.

        Otherwise the first step of a resumed run would sum its gradients in another order than
        the uninterrupted run, and from three ranks on that changes their last bits.
        """
        self.wrapper(lambda: None)
        for weight in reversed(self.parameters):
            self._add_zero_gradients([weight])
        self.wrapper.zero_grad()

    def _add_zero_gradients(self, parameters: list[Tensor]) -> None:
        frozen = [weight for weight in parameters if not weight.requires_grad]  # for another phase
        for weight in frozen:
            weight.requires_grad_(True)
        zeros = [torch.zeros_like(weight) for weight in parameters]
        zeros = [
            z.to_sparse(1) if w in self.sparse else z
            for w, z in zip(parameters, zeros, strict=True)
        ]
        if parameters:
            torch.autograd.backward(parameters, zeros)
        for weight in frozen:
            weight.requires_grad_(False)
