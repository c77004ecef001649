"""Checks that replicas stay equal. Parameters may differ for a while, as in local SGD."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from ...findings import Finding
from ...places import Place
from ...watching.report import error, warning
from ...watching.run import Judge, Process, Run, RunEnded
from .parameters import OptimizerHistory, Reading, Snapshot

TOLERANCE = 1e-6  # relative to a parameter's norm, since ranks may sum in a different order


@dataclass
class Comparison:
    """One parameter's history of agreement across the ranks."""

    first: Reading
    started_equal: bool
    is_trained: bool = False
    first_differing: list[Reading] | None = None  # on every rank, when it was first seen to differ
    latest: list[Reading] = field(default_factory=list)
    is_trained_while_differing: bool = False
    has_reconverged: bool = False

    def update(self, readings: list[Reading], equal: bool, is_last: bool) -> None:
        if self.first_differing:
            self.has_reconverged |= equal
            self.is_trained_while_differing |= not all(map(_agree, self.first_differing, readings))
        if not is_last:  # at the end, one rank may have loaded its best weights
            self.is_trained |= not all(_agree(self.first, each) for each in readings)
            self.first_differing = self.first_differing or (None if equal else readings)
            self.latest = readings


@dataclass
class Replicas:
    comparisons: dict[tuple, Comparison] = field(default_factory=dict)
    steps: int = 0
    steps_with_exchange: int = 0
    is_data_parallel: bool = False
    temporary: set[Place] = field(default_factory=set)  # optimizers of short-lived model copies


class ReplicaJudge(Judge):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.replicas: dict[tuple, Replicas] = defaultdict(Replicas)

    def on_snapshot(self, event: Snapshot, sender: Process) -> None:
        key = (sender.generation, event.moment)
        if not (snapshots := self.collect(sender, event.ranks, key, event)):
            return
        replicas = self.replicas[sender.world, sender.generation, event.ranks]
        tables = [{each.history.key: each for each in s.readings} for s in snapshots]
        if event.moment is not None:
            replicas.steps += 1
            replicas.steps_with_exchange += any(snapshot.exchanged for snapshot in snapshots)
            replicas.is_data_parallel |= event.is_data_parallel
            for gone in replicas.comparisons.keys() - tables[0].keys():
                history = replicas.comparisons[gone].first.history
                if history.optimizer and not history.wrapper:
                    replicas.temporary.add(history.optimizer.place)
                    del replicas.comparisons[gone]
        for name in filter(lambda name: all(name in table for table in tables), tables[0]):
            readings = [table[name] for table in tables]
            equal = all(_agree(readings[0], other) for other in readings[1:])
            comparison = replicas.comparisons.setdefault(name, Comparison(readings[0], equal))
            comparison.update(readings, equal, is_last=event.moment is None)

    def on_end(self, event: RunEnded, sender: None) -> None:
        for replicas in self.replicas.values():
            causes = set()
            for comparison in replicas.comparisons.values():
                if comparison.is_trained_while_differing and not comparison.has_reconverged:
                    history = comparison.first.history
                    cause = (history.wrapper and history.wrapper.place, history.is_averaged)
                    if cause not in causes and (finding := _explain(comparison, replicas)):
                        causes.add(cause)
                        self.run.add(finding)


def _agree(one: Reading, other: Reading) -> bool:
    if not (math.isfinite(one.norm) or math.isfinite(other.norm)):
        return True
    bound = TOLERANCE * one.norm
    return abs(one.total - other.total) <= bound and abs(one.norm - other.norm) <= bound


def _explain(comparison: Comparison, replicas: Replicas) -> Finding | None:
    readings, history = comparison.first_differing or [], comparison.latest[0].history
    wrapper, differs = history.wrapper, f"The ranks' copies of {history.name} differ"
    if wrapper is None:
        return _outside_ddp(comparison, replicas, differs)
    if not history.is_averaged:
        message = f"{differs}: it was frozen when DDP wrapped it, so its gradient is not averaged."
        fix = "Wrap the model in DDP again after unfreezing, or freeze only after wrapping."
        return error("outside_ddp", wrapper.place, message, fix)
    if wrapper.is_customised and wrapper.has_averaged:
        return None
    if finding := _one_rank_differs(comparison, differs):
        return error("diverged", *finding)
    if skipped := (readings[0].history.wrapper or wrapper).skipped_in_step:
        how, place = skipped
        why, fix = SKIPPED[how]
        may_be_intended = wrapper.has_averaged or how == "no_sync"  # as in a short run of local SGD
        report = warning if may_be_intended else error
        return report("unaveraged", place, f"{differs}: {why}", fix)
    edited = next(filter(None, (reading.edited_at for reading in readings)), None)
    optimizer = history.optimizer or OptimizerHistory(wrapper.place)
    place = edited or optimizer.gradient_edited_at or optimizer.stepped_at or wrapper.place
    message = f"{differs} after this line, so each trains a model of its own."
    fix = "Change parameters and averaged gradients only by values that are equal on every rank."
    return warning("diverged", place, message, fix)


SKIPPED = {
    "bypass": (
        "this call bypasses the DDP wrapper, so the gradients are never averaged.",
        "Train through the wrapper, and use `.module` only to evaluate and to save.",
    ),
    "no_sync": (
        "the last forward pass before the step runs under no_sync, so nothing is averaged.",
        "Run the last micro-batch of every step, forward and backward, outside no_sync.",
    ),
}


def _one_rank_differs(comparison: Comparison, differs: str) -> tuple | None:
    """The line, message and fix for an action that not all ranks took in the same way."""
    readings = comparison.first_differing or []
    edits = [reading.edited_at for reading in readings]
    if len(set(edits)) > 1:
        fix = "Do it on every rank, or before DDP wraps the model and copies rank 0's weights."
        return next(filter(None, edits)), f"{differs}: not every rank changes it here.", fix
    optimizers = [reading.history.optimizer for reading in readings if reading.history.optimizer]
    if len(optimizers) < len(readings):
        return None
    if len(loads := {optimizer.loaded_at for optimizer in optimizers}) > 1:
        message = f"{differs}: not every rank loads the optimizer's state."
        return next(filter(None, loads)), message, "Load it on every rank."
    stepped = next(filter(None, (optimizer.stepped_at for optimizer in optimizers)), None)
    if len({optimizer.steps for optimizer in optimizers}) > 1:
        message = f"{differs}: not every rank takes every optimizer step."
        return stepped, message, "Let the ranks agree, with an all_reduce, before one skips a step."
    if any(optimizer.settings != optimizers[0].settings for optimizer in optimizers):
        rates = [[group.get("lr") for group in optimizer.settings] for optimizer in optimizers]
        scheduled = next(filter(None, (optimizer.scheduled_at for optimizer in optimizers)), None)
        message = (
            f"{differs}: their optimizers have different settings, with learning rates {rates}."
        )
        fix = "Step the scheduler on every rank, and all-reduce any metric that it depends on."
        return scheduled or stepped, message, fix
    return None


def _outside_ddp(comparison: Comparison, replicas: Replicas, differs: str) -> Finding | None:
    """Explains a differing parameter that no DDP wrapper holds.

    It may differ on purpose, under model parallelism or in independent runs.
    """
    history, comparisons = comparison.latest[0].history, replicas.comparisons.values()
    optimizer = history.optimizer
    is_split = replicas.steps_with_exchange >= 0.75 * (replicas.steps - 1)
    if not (comparison.is_trained and optimizer) or optimizer.place in replicas.temporary:
        return None
    if is_split and not history.is_broadcast:
        return None
    has_ddp = any(each.first.history.wrapper for each in comparisons)
    alone = _one_rank_differs(comparison, differs)
    if not (has_ddp or replicas.is_data_parallel or (comparison.started_equal and not alone)):
        return None
    if alone and comparison.started_equal and not has_ddp:
        return warning("diverged", *alone)
    if has_ddp:
        message = f"{differs}: this optimizer trains it, but no DDP wrapper holds it."
        fix = (
            "Make it part of the module before DDP wraps that module, or give it a DDP wrapper of "
            "its own."
        )
        return warning("outside_ddp", optimizer.place, message, fix)
    if not comparison.started_equal:
        message = f"{differs} from the start, and nothing makes them equal."
        fix = "Wrap the model in DDP, or broadcast rank 0's weights and average every gradient."
        return warning("diverged", history.made or optimizer.place, message, fix)
    message = f"{differs} after this step, because its gradient is not averaged."
    fix = "Wrap the model in DDP, or all_reduce every gradient before the step."
    return warning("unaveraged", optimizer.stepped_at or optimizer.place, message, fix)
