"""Finds out how micro-batches must be combined, so that they give the whole batch's loss."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ..training.parts import Adaptations
from ..training.step.buffers import scratch_state
from ..training.step.whole_batch import WholeBatchError, has_rows, whole_batch_losses
from .probe import PROBED_BATCHES, Probe, inconclusive_on_error, rows_of

GRADIENT_TOLERANCE = 1e-3


class Mismatch(NamedTuple):
    whole: float
    parts: float


class _Call(NamedTuple):
    """One call of a module that turns the batch's rows into a loss."""

    name: str
    module: nn.Module
    arguments: tuple[tuple, dict]


def find_reduction(probe: Probe, base: Adaptations, is_quiet: bool) -> Adaptations | Mismatch:
    """Tries the loss as a mean, as a sum, and with the whole batch. The first that fits is taken.

    Without `is_quiet`, noise is left in the objective, and only its loss modules can be tested.
    """
    suspects = _modules_that_are_no_means(probe) or []
    whole_batch = replace(base, whole_batch=suspects)
    if not is_quiet:
        return whole_batch
    summed = _summed_terms(probe) or {}
    mismatch = _mismatch(probe)
    mean = replace(base, summed_terms={phase: terms - {"loss"} for phase, terms in summed.items()})
    if mismatch is None and not suspects:
        return mean
    is_a_sum = any("loss" in terms for terms in summed.values())
    for attempt in [replace(base, summed_terms=summed)] * is_a_sum + [whole_batch] * bool(suspects):
        with contextlib.suppress(WholeBatchError), _adapted(probe, attempt):
            if _mismatch(probe) is None:
                return attempt
    return mismatch or mean


@contextlib.contextmanager
def _adapted(probe: Probe, adaptations: Adaptations) -> Iterator[None]:
    adaptations.apply_to(probe.objective)
    try:
        yield
    finally:
        Adaptations(attributes=adaptations.attributes).apply_to(probe.objective)
        for name in adaptations.whole_batch:
            vars(probe.objective.get_submodule(name))["whole_batch"] = False


@inconclusive_on_error
def _mismatch(probe: Probe) -> Mismatch | None:
    """The batch's loss and what a step would make of its parts, if they differ."""
    for phase in probe.objective.phases():
        whole = float(probe.run(phase, [probe.whole])[0].loss)
        for parts in (probe.singles, probe.halves):
            outputs = inconclusive_on_error(Probe.run)(probe, phase, parts) or []
            shares = [
                float(terms["loss"]) * part.weight for part, terms, _ in outputs if part.weight
            ]
            if outputs and probe.differ(whole, sum(shares), scale=sum(map(abs, shares))):
                return Mismatch(whole, sum(shares))
    return None


@inconclusive_on_error
def _summed_terms(probe: Probe) -> dict[str, set[str]]:
    """For each phase, the terms whose values on the two halves add up to that on the batch."""
    summed: dict[str, set[str]] = {}
    for phase in probe.objective.phases():
        (whole,), halves = probe.run(phase, [probe.whole]), probe.run(phase, probe.halves)
        summed[phase] = set()
        for name, value in whole.terms.items():
            parts = [float(half.terms.get(name, 0)) for half in halves]
            is_zero = not probe.differ(
                float(value), 0
            )  # or not finite: either way it tells nothing
            if not is_zero and not probe.differ(float(value), sum(parts), sum(map(abs, parts))):
                summed[phase].add(name)
    return summed


@inconclusive_on_error
def _modules_that_are_no_means(probe: Probe) -> list[str]:
    """Tests each loss module alone, on the arguments that the objective gives it."""
    found: dict[str, None] = {}
    try:
        for number in range(min(PROBED_BATCHES, max(len(probe.order) // probe.size, 1))):
            probe.use_batch(number)
            calls = [
                call for phase in probe.objective.phases() for call in _loss_calls(probe, phase)
            ]
            found |= {call.name: None for call in calls if _is_a_mean(probe, call) is False}
            if all(call.name in found for call in calls):
                break
    finally:
        probe.use_batch(0)
    return list(found)


def _loss_calls(probe: Probe, phase: str) -> list[_Call]:
    """The calls of the outermost modules that return a loss. The network itself is none of them."""
    objective, calls = probe.objective, []
    network = {
        layer for layer in objective.model.modules() if any(True for _ in layer.parameters())
    }
    settled = {layer for loss in whole_batch_losses(objective) for layer in loss.modules()}

    def record(name: str, module: nn.Module, args: tuple, kwargs: dict, result: Any) -> None:
        terms = list(result.values()) if isinstance(result, Mapping) else tree_leaves(result)
        is_loss = terms and all(not getattr(term, "ndim", 0) for term in terms)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if is_loss and any(has_rows(tensor, len(probe.whole)) for tensor in tensors):
            calls.append(_Call(name, module, (args, kwargs)))

    with contextlib.ExitStack() as stack:
        for name, module in objective.named_modules():
            if module not in (objective, objective.model) and module not in network | settled:
                hook = module.register_forward_hook(partial(record, name), with_kwargs=True)
                stack.enter_context(hook)
        probe.run(phase, [probe.whole])
    names = tuple(f"{call.name}." for call in calls)
    return [call for call in calls if not call.name.startswith(names)]


@inconclusive_on_error
def _is_a_mean(probe: Probe, call: _Call) -> bool:
    """Compares gradients, which differ even where similar samples give nearly the same value."""
    size, parts = len(probe.whole), probe.micro_batches(probe.singles)
    args, kwargs = tree_map_only(Tensor, _with_gradient, call.arguments)
    inputs = [leaf for leaf in tree_leaves(args[:1] or kwargs) if getattr(leaf, "requires_grad", 0)]

    def gradient(shares: list[tuple[range, float]]) -> Tensor:
        total = torch.zeros((), device=probe.device, requires_grad=True)
        for positions, weight in shares:
            own_args, own_kwargs = rows_of((args, kwargs), positions, size)
            with probe.noise(), scratch_state(probe.objective):
                result = call.module.forward(*own_args, **own_kwargs)
            terms = [result.get("loss", result)] if isinstance(result, Mapping) else result
            total = total + weight * sum(tree_leaves(terms))
        parts = torch.autograd.grad(total, inputs, materialize_grads=True)
        return torch.cat([part.flatten().double() for part in parts])

    with _SpotsWeightedMeans() as spotted:
        whole = gradient([(probe.whole, 1.0)])
    if spotted.found and probe.objective.count(parts[0].input, parts[0].target) is None:
        return False
    split = gradient([(part.positions, part.weight) for part in parts if part.weight])
    return not whole.isfinite().all() or bool(
        (whole - split).norm() <= GRADIENT_TOLERANCE * whole.norm()
    )


def _with_gradient(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.is_floating_point())


class _SpotsWeightedMeans(TorchFunctionMode):
    """Notices a cross-entropy that ignores a label, even if the probed samples lack that label."""

    found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.cross_entropy, F.nll_loss) and kwargs["reduction"] == "mean":
            self.found |= kwargs["ignore_index"] != -100
        return func(*args, **kwargs or {})
