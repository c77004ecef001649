"""Sends a fingerprint of each trained parameter before every backward pass.

It also sends what has happened to the parameter since the last one, to explain any difference.
"""

import itertools
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ...places import Place, user_line
from ...simulator.events import CollectiveStarts, OpRan
from ...simulator.functions.gradients import in_backward
from ...simulator.placement import storage_notes, unsimulated
from ...watching.hooks import around
from ...watching.link import link
from ...watching.ranks import Finishing
from ..devices.strays import chosen_at
from ..fingerprints import has_values, is_plain
from ..hangs.collectives import group_ranks, public_name
from ..training import (
    ActivationsExchanged,
    BackwardPass,
    DdpWrapped,
    ModelCalled,
    OptimizerSteps,
    ParametersAdded,
    Training,
)


@dataclass(eq=False)
class Wrapper:
    """How a DDP wrapper has been used so far."""

    place: Place
    ranks: tuple[int, ...]
    is_customised: bool = False  # it has a comm hook or a Join, so replicas may differ for a while
    has_averaged: bool = False
    called_in: int = -1  # the number of the latest pass that went through it
    skipped: tuple[str, Place] | None = None  # why the latest call averaged nothing, and where
    skipped_in_step: tuple[str, Place] | None = None  # the same, for the previous backward pass


@dataclass(eq=False)
class OptimizerHistory:
    """How an optimizer has been used so far."""

    place: Place
    steps: int = 0
    stepped_at: Place | None = None
    loaded_at: Place | None = None
    scheduled_at: Place | None = None
    gradient_edited_at: Place | None = None  # an in-place change after the backward pass
    settings: list[dict[str, float]] = field(default_factory=list)


@dataclass
class History:
    """What is known about one parameter."""

    key: tuple  # the same on every rank
    name: str
    wrapper: Wrapper | None = None
    # Whether DDP averages its gradient, which it does not if it was frozen.
    is_averaged: bool = False
    optimizer: OptimizerHistory | None = None
    made: Place | None = None
    is_broadcast: bool = False  # the script broadcasts it, so it is meant to be a replica


class Reading(NamedTuple):
    """A parameter's fingerprint at one step: its sum and its norm."""

    history: History
    total: float
    norm: float
    edited_at: Place | None  # the latest in-place change outside an optimizer


class Snapshot(NamedTuple):
    """One rank's readings at one step."""

    ranks: tuple[int, ...]
    moment: tuple | None  # the same on ranks that are at the same step. None is the end
    readings: list[Reading]
    exchanged: bool  # whether activations were exchanged since the last snapshot
    is_data_parallel: bool


class ParameterProbe:
    def __init__(self, training: Training) -> None:
        self.training = training
        self.histories: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self.wrappers: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self.optimizers: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self.numbers: dict[object, itertools.count] = defaultdict(itertools.count)
        # Snapshots are matched by the count of collectives, since ranks may take different numbers
        # of steps.
        self.collectives: Counter[tuple[int, ...]] = Counter()
        self.since: Counter[tuple[int, ...]] = Counter()
        self.exchanged = False
        self.awaits_step = False

    def on_wrapped(self, event: DdpWrapped) -> None:
        ddp = event.wrapper
        self.wrappers[ddp] = wrapper = Wrapper(user_line(), group_ranks(ddp.process_group))
        number = next(self.numbers[wrapper.ranks])
        for name, parameter in ddp.module.named_parameters():
            known = self.histories.pop(parameter, None)
            if name not in ddp.parameters_to_ignore:
                record = known.optimizer if known else None
                is_averaged = parameter.requires_grad
                history = History((number, name), f"`{name}`", wrapper, is_averaged, record)
                self._track(parameter, history)

    def on_optimizer(self, event: ParametersAdded) -> None:
        place = user_line()
        record = self.optimizers.setdefault(event.optimizer, OptimizerHistory(place))
        ignored = {
            id(parameter)
            for ddp in self.wrappers
            for name, parameter in ddp.module.named_parameters()
            if name in ddp.parameters_to_ignore
        }
        for parameter in event.parameters:
            if parameter in self.histories:
                self.histories[parameter].optimizer = record
            elif isinstance(parameter, nn.Parameter) and id(parameter) not in ignored:
                shape = tuple(parameter.shape)
                key = (place, shape, next(self.numbers[place, shape]))
                made = chosen_at(parameter) or place
                name = f"a parameter of shape {shape} from {made}"
                self._track(parameter, History(key, name, optimizer=record, made=made))

    def on_call(self, event: ModelCalled) -> None:
        if wrapper := self.wrappers.get(event.module):
            averages = event.module.require_backward_grad_sync
            wrapper.skipped = None if averages else ("no_sync", event.place)
            wrapper.has_averaged |= bool(averages)
            wrapper.called_in = self.training.passes
        elif (first := next(nn.Module.parameters(event.module), None)) is not None:
            wrapper = getattr(self.histories.get(first), "wrapper", None)
            if wrapper and wrapper.called_in != self.training.passes:
                wrapper.skipped = "bypass", event.place

    def on_step(self, event: OptimizerSteps) -> None:
        self.awaits_step = False
        if record := self.optimizers.get(event.optimizer):
            record.steps, record.stepped_at = record.steps + 1, user_line()
            first = [p.grad for group in event.optimizer.param_groups for p in group["params"][:1]]
            edits = (
                storage_notes(gradient).get("_edited_at") for gradient in filter(is_plain, first)
            )
            record.gradient_edited_at = next(edits, None)
            record.settings = [
                {key: value for key, value in group.items() if isinstance(value, float)}
                for group in event.optimizer.param_groups
            ]

    @around("torch.optim:Optimizer.load_state_dict")
    def load_state(
        self, original: Callable, optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        if record := self.optimizers.get(optimizer):
            record.loaded_at = user_line()
        return original(optimizer, *args, **kwargs)

    @around(
        "torch.optim.lr_scheduler:LRScheduler.step",
        "torch.optim.lr_scheduler:ReduceLROnPlateau.step",
    )
    def schedule(self, original: Callable, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        if record := self.optimizers.get(scheduler.optimizer):
            record.scheduled_at = user_line()
        return original(scheduler, *args, **kwargs)

    def on_op(self, event: OpRan) -> None:
        if event.written and self.histories and not in_backward():
            place = user_line()
            for memory in map(storage_notes, event.written):
                memory["_edited_at"] = place

    def on_collective(self, event: CollectiveStarts) -> None:
        if public_name(event.call) == "broadcast":
            storage_notes(event.call.inputs[0])["_is_broadcast"] = True
        is_message = public_name(event.call) in ("send", "recv")
        if threading.current_thread() is threading.main_thread() and not is_message:
            ranks = group_ranks(event.group)
            self.collectives[ranks] += 1
            self.since[ranks] = 0

    def on_exchange(self, event: ActivationsExchanged) -> None:
        self.exchanged = True

    def on_backward(self, event: BackwardPass) -> None:
        # Ignore a local backward pass between DDP's and the step, as for a saliency map.
        wrappers = list(self.wrappers.values())
        is_local_pass = self.awaits_step and any(wrapper.skipped for wrapper in wrappers)
        if not is_local_pass:
            self._send(is_last=False)
            self.awaits_step = bool(self.optimizers) and not any(each.skipped for each in wrappers)
        for wrapper in self.wrappers.values():
            wrapper.skipped_in_step = wrapper.skipped

    def on_finish(self, event: Finishing) -> None:
        self._send(is_last=True)
        self.histories.clear()

    def _track(self, parameter: Tensor, history: History) -> None:
        is_shard = getattr(parameter, "_fsdp_flattened", False)
        if len(link.ranks) > 1 and is_plain(parameter) and not is_shard:
            self.histories[parameter] = history
            storage_notes(parameter).pop("_edited_at", None)

    def _send(self, is_last: bool) -> None:
        for ddp, wrapper in self.wrappers.items():
            wrapper.is_customised = bool(ddp._comm_hooks) or ddp._join_config.enable
        peers = self.training.wrapped_on or self.training.averaged_on or link.ranks
        by_ranks = defaultdict(list)
        with unsimulated():
            for parameter, history in list(self.histories.items()):
                if parameter.requires_grad and has_values(parameter):
                    ranks = history.wrapper.ranks if history.wrapper else peers
                    by_ranks[ranks].append(_read(parameter, history))
        for ranks, readings in by_ranks.items():
            self.since[ranks] += 1
            moment = None if is_last else (self.collectives[ranks], self.since[ranks])
            is_data_parallel = bool(self.training.peers) or self.training.shares_data
            link.send(Snapshot(ranks, moment, readings, self.exchanged, is_data_parallel))
        self.exchanged = False


def _read(parameter: Tensor, history: History) -> Reading:
    values = torch.view_as_real(parameter) if parameter.is_complex() else parameter
    values = values.float() if values.itemsize < 4 else values
    history.is_broadcast = storage_notes(parameter).get("_is_broadcast", False)
    edited = storage_notes(parameter).pop("_edited_at", None)
    if history.optimizer and edited == history.optimizer.stepped_at:
        edited = None
    return Reading(history, values.sum().item(), torch.linalg.vector_norm(values).item(), edited)
