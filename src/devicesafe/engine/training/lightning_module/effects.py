"""Takes what a step has changed in a module back out, and applies it later, once it is merged.

That is the state of its metrics, and the lists, numbers and tensors among its own attributes.
"""

import contextlib
import copy
import operator
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torchmetrics import Metric
from torchmetrics.utilities import data as reductions

from ..plain_data import is_users_object
from .logbook import Entry
from .saved_state import own_attributes

Effects = dict[str, Any]  # "logs", "state" by path, "metrics" by name, and the step's "output"
Path = tuple[Any, ...]
Slot = tuple[dict[Any, Any], Any]  # a dict or an object's attributes, and a key in it
LARGEST_DICT, LARGEST_TENSOR = 1000, 100_000  # larger ones are taken for constants
RULES = {
    reductions.dim_zero_sum: "sum",
    reductions.dim_zero_cat: "rows",
    reductions.dim_zero_max: "max",
    reductions.dim_zero_min: "min",
}


def declared_rule(metric: Metric, state: str) -> str | None:
    """How a metric's state is added up. None if the order of the batches matters."""
    is_list = isinstance(metric._defaults[state], list)
    return "rows" if is_list else RULES.get(metric._reductions[state])  # type: ignore[arg-type]


def slots(model: nn.Module) -> dict[Path, Slot]:
    """The module's own attributes, and what is inside its small dicts and plain objects."""
    found: dict[Path, Slot] = {}

    def visit(owner: dict[Any, Any], keys: Any, path: Path) -> None:
        for key in keys:
            inner = vars(owner[key]) if is_users_object(owner[key]) else owner[key]
            if isinstance(inner, dict) and len(inner) <= LARGEST_DICT and len(path) < 3:
                visit(inner, list(inner), (*path, key))
            else:
                found[(*path, key)] = owner, key

    visit(vars(model), own_attributes(model), ())
    return found


@contextlib.contextmanager
def taking_back_state(model: nn.Module, changes: dict[Path, Any]) -> Iterator[None]:
    """Undoes the block's changes, and puts them into `changes`. A list gives what it has gained."""
    before = {path: owner[key] for path, (owner, key) in slots(model).items()}
    copies = {path: _snapshot(value) for path, value in before.items()}
    try:
        yield
    finally:
        for path, (owner, key) in slots(model).items():
            value, old = owner[key], copies.get(path)
            if path in before and _is_unchanged(value, before[path], old):
                continue
            if isinstance(value, list | deque):
                old_items = old if isinstance(old, list | deque) else []
                is_longer = len(value) >= len(old_items)
                keeps = is_longer and all(map(operator.is_, old_items, value))
                value = {"keeps": keeps, "added": list(value)[len(old_items) if keeps else 0 :]}
            changes[path] = detached(value)
            if path in before:
                owner[key] = old
            else:
                del owner[key]


def _snapshot(value: Any) -> Any:
    if isinstance(value, nn.Parameter):
        return value
    if isinstance(value, Tensor | np.ndarray):
        is_small = np.prod(value.shape) <= LARGEST_TENSOR
        return (value.clone() if isinstance(value, Tensor) else value.copy()) if is_small else value
    return copy.copy(value) if isinstance(value, list | deque | set) else value


def _is_unchanged(value: Any, original: Any, snapshot: Any) -> bool:
    if value is not original:
        return (
            type(value) in (int, float, bool, str)
            and type(original) is type(value)
            and value == original
        )
    if value is snapshot:
        return True
    if isinstance(value, Tensor):
        return value._version == 0 or bool(((value == snapshot) | (value != value)).all())
    if isinstance(value, np.ndarray):
        return value.tobytes() == snapshot.tobytes()
    if isinstance(value, set):
        return value == snapshot
    return len(value) == len(snapshot) and all(map(operator.is_, value, snapshot))


@contextlib.contextmanager
def taking_back_metrics(
    metrics: dict[str, Metric], changes: dict[str, Any], device: torch.device
) -> Iterator[None]:
    """Starts each metric empty, and puts what the block has added into `changes`."""
    before = {name: dict(vars(metric)) for name, metric in metrics.items()}
    for metric in metrics.values():
        if getattr(metric, "_is_replica", False):  # whose methods are still bound to the original
            del vars(metric)["update"], vars(metric)["compute"]
            metric.__setstate__({"_device": device})
        vars(metric).update(_update_count=0, _forward_cache=None, _computed=None)
        for state, default in metric._defaults.items():
            empty: Any = default.to(metric.device, copy=True) if isinstance(default, Tensor) else []
            vars(metric)[state] = empty
    try:
        yield
    finally:
        for name, metric in metrics.items():
            if metric._update_count:
                states = detached({state: getattr(metric, state) for state in metric._defaults})
                was_called = metric._forward_cache is not None
                changes[name] = {"states": states, "was_called": was_called}
            vars(metric).update(before[name])


def apply(model: nn.Module, effects: Effects) -> list[Entry]:
    """Changes the module, and returns the logs, with the metrics' values for the whole batch."""
    for path, change in effects["state"].items():
        owner: Any = vars(model)
        for key in path[:-1]:
            inner = owner.setdefault(key, {})
            owner = inner if isinstance(inner, dict) else vars(inner)
        if is_list_change(change):
            items = owner.get(path[-1])
            items = owner[path[-1]] = items if isinstance(items, list | deque) else []
            if not change["keeps"]:
                items.clear()
            items.extend(change["added"])
        else:
            owner[path[-1]] = change
    for name, change in effects["metrics"].items():
        _add_to_metric(model.get_submodule(name), change)
    for entry in effects["logs"]:
        if entry["metric"] in effects["metrics"]:
            metric: Any = model.get_submodule(entry["metric"])
            value = metric.compute() if entry["attribute"] == "_computed" else metric._forward_cache
            if isinstance(value, Tensor) and value.numel() == 1:
                entry["value"] = value.reshape(())
    return effects["logs"]


def _add_to_metric(metric: Any, change: dict[str, Any]) -> None:
    """Does what calling a metric does after its `update`."""
    earlier = {state: getattr(metric, state) for state in metric._defaults}
    vars(metric).update(change["states"], _computed=None, _update_count=metric._update_count + 1)
    metric._forward_cache = metric.compute() if change["was_called"] else None
    metric._computed = None
    metric._reduce_states(earlier)


def is_list_change(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"keeps", "added"}


def detached(value: Any) -> Any:
    return tree_map_only(Tensor, Tensor.detach, value)
