"""Merges the effects of a batch's micro-batches into those of the whole batch.

Whether a number is a mean, a sum or neither cannot be seen from one value. So the trial runs try
each rule on a batch and its parts, and keep the one that fits.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ....failures import InputError
from .effects import Effects, Path, declared_rule, is_list_change, slots

Rules = dict[Path, str | None]  # None where no rule fits
ALL_RULES = ("rows", "mean", "sum", "mean by samples", "max", "min")
UNKNOWN: Any = object()
TOLERANCE = 2e-4


class Part(NamedTuple):
    """One micro-batch's effects, or a value inside them."""

    positions: range
    weight: float
    value: Any

    def at(self, key: Any) -> "Part":
        return self._replace(value=self.value[key])


class Merger:
    """Given the `whole` batch's value too, its methods fill in `rules`."""

    def __init__(self, model: nn.Module, rules: Rules) -> None:
        self.model, self.rules = model, rules

    def effects(self, parts: list[Part], whole: Any = UNKNOWN) -> Effects:
        def section(name: str) -> tuple[list[Part], Any]:
            return [part.at(name) for part in parts], _inside(whole, name)

        return {
            "logs": self._logs(*section("logs")),
            "state": self._state(*section("state")),
            "metrics": self._metrics(*section("metrics")),
            "output": self.value(("output",), *section("output")),
        }

    def _logs(self, parts: list[Part], whole: Any) -> list[dict[str, Any]]:
        by_name = [part._replace(value=_by_name(part.value)) for part in parts]
        whole, merged = whole if whole is UNKNOWN else _by_name(whole), []
        for key, having in _by_key(by_name).items():
            entry = dict(having[0].value)
            for field, rule in (("value", entry["reduction"]), ("batch_size", "sum")):
                if entry[field] is not None and not (field == "value" and entry["metric"]):
                    values = [part.at(field) for part in having]
                    expected = _inside(_inside(whole, key), field)
                    entry[field] = self.value(("logs", key[0], field), values, expected, rule)
            merged.append(entry)
        return merged

    def _state(self, parts: list[Part], whole: Any) -> dict[Path, Any]:
        merged, found = {}, slots(self.model) if any(part.value for part in parts) else {}
        for path, having in _by_key(parts).items():
            expected = _inside(whole, path)
            if is_list_change(first := having[0].value):
                items = [part.at("added") for part in having]
                added = self.value(("state", *path), items, _inside(expected, "added"))
                merged[path] = first | {"added": added}
                continue
            before: Any = found[path][0][found[path][1]] if path in found else None
            if _is_numeric(before) and np.shape(before) == np.shape(first):
                having = [part._replace(value=part.value.get(path, before)) for part in parts]
            else:
                before = 0
            merged[path] = self.value(("state", *path), having, expected, "sum", before)
        return merged

    def _metrics(self, parts: list[Part], whole: Any) -> dict[str, Any]:
        merged = {}
        for name, having in _by_key(parts).items():
            metric: Any = self.model.get_submodule(name)
            states = {}
            for state in metric._defaults:
                path, rule = ("metrics", name, state), declared_rule(metric, state)
                if rule is None:
                    self.rules[path] = None
                values = [part.at("states").at(state) for part in having]
                expected = _inside(_inside(_inside(whole, name), "states"), state)
                states[state] = self.value(path, values, expected if rule else UNKNOWN, rule)
            merged[name] = having[0].value | {"states": states}
        return merged

    def value(
        self,
        path: Path,
        parts: list[Part],
        whole: Any = UNKNOWN,
        likely: str | None = None,
        before: Any = 0,
    ) -> Any:
        """`likely` is the rule to try first. A sum adds what each part has added to `before`."""
        first = parts[0].value
        if isinstance(first, dict):
            return {
                key: self.value((*path, key), having, _inside(whole, key))
                for key, having in _by_key(parts).items()
            }
        if isinstance(first, list | tuple):
            return self._sequence(path, parts, whole, likely)
        likely = likely or _likely_rule(parts)
        if whole is not UNKNOWN:
            fitting = (r for r in (likely, *ALL_RULES) if _fits(r, parts, before, whole))
            self.rules[path] = next(fitting, None)
        elif path[0] != "logs" and self.rules.get(path, likely) is None:
            raise InputError(cannot_merge(path))
        try:
            return _combine(self.rules.get(path) or likely, parts, before)
        except (TypeError, ValueError, RuntimeError):
            if whole is UNKNOWN:
                raise InputError(cannot_merge(path)) from None
            return first

    def _sequence(self, path: Path, parts: list[Part], whole: Any, likely: str | None) -> Any:
        """Has an item for each sample, or else the same items in each part."""
        lengths, key = {len(part.value) for part in parts}, (*path, "items")
        if whole is not UNKNOWN and any(lengths):
            self.rules[key] = "aligned" if lengths == {len(whole)} else "rows"
        has_rows = all(map(_has_an_item_for_each_sample, parts))
        if len(lengths) > 1 or self.rules.get(key, "rows" if has_rows else "aligned") == "rows":
            return _combine("rows", parts, 0)
        items = [
            self.value((*path, n), [part.at(n) for part in parts], _inside(whole, n), likely)
            for n in range(lengths.pop())
        ]
        return _like(parts[0].value, items)


def cannot_merge(path: Path) -> str:
    is_attribute = path[0] in ("state", "metrics")
    name = f"`self.{path[1]}`" if is_attribute else f"The {path[0]} of on_train_batch_end"
    return (
        f"{name} cannot be put together from the parts of a batch, as it is no mean, sum or list "
        "of samples. Train on one device without accumulation, or compute it in validation."
    )


def _combine(rule: str, parts: list[Part], before: Any) -> Any:
    values = [part.value for part in parts]
    if rule == "rows":
        return _join_rows(parts)
    if rule == "sum":
        return sum((value - before for value in values[1:]), start=values[0])
    if rule in ("max", "min"):
        if isinstance(values[0], Tensor):
            return getattr(torch.stack(values), f"a{rule}")(0)
        return (
            getattr(np, rule)(values, 0)
            if np.ndim(values[0])
            else {"max": max, "min": min}[rule](values)
        )
    if not _is_floating(values[0]) and all(_are_close(values[0], value, 0) for value in values):
        return values[0]
    weights = [part.weight if rule == "mean" else len(part.positions) for part in parts]
    shares = [(value, weight) for value, weight in zip(values, weights, strict=True) if weight]
    return sum(value * (weight / sum(weights)) for value, weight in shares) if shares else values[0]


def _join_rows(parts: list[Part]) -> Any:
    """In the batch's order, if each part has a row for each sample."""
    values, first = [part.value for part in parts], parts[0].value
    order: Any = slice(None)
    if all(len(part.value) == len(part.positions) for part in parts):
        order = np.argsort([position for part in parts for position in part.positions]).tolist()
    if isinstance(first, Tensor | np.ndarray):
        return (torch.cat if isinstance(first, Tensor) else np.concatenate)(values)[order]
    if not isinstance(first, list | tuple):
        raise TypeError
    items = [item for value in values for item in value]
    return _like(first, items if isinstance(order, slice) else [items[n] for n in order])


def _has_an_item_for_each_sample(part: Part) -> bool:
    """A pair `[x, y]` of two samples has not, since both its items have two rows."""
    rows = len(part.positions)
    lengths = {len(item) if getattr(item, "ndim", 0) else None for item in part.value}
    return len(part.value) == rows and lengths != {rows}


def _likely_rule(parts: list[Part]) -> str:
    if _is_numeric(parts[0].value) and np.shape(parts[0].value):
        return "rows"
    return "sum" if _is_numeric(parts[0].value) and not _is_floating(parts[0].value) else "mean"


def _fits(rule: str, parts: list[Part], before: Any, whole: Any) -> bool:
    try:
        return _are_close(_combine(rule, parts, before), whole, TOLERANCE)
    except (TypeError, ValueError, RuntimeError):
        return False


def _are_close(one: Any, other: Any, tolerance: float) -> bool:
    if not (_is_numeric(one) and _is_numeric(other)):
        return bool(one == other)
    one, other = (torch.as_tensor(each).double().cpu() for each in (one, other))
    scale = float(other.nan_to_num(0, 0, 0).abs().max()) if other.numel() else 0
    return one.shape == other.shape and one.allclose(other, 0, tolerance * (scale + 1e-3), True)


def _is_numeric(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray | np.number | int | float)


def _is_floating(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point()
    return _is_numeric(value) and np.asarray(value).dtype.kind == "f"


def _like(model: list | tuple, items: list[Any]) -> Any:
    return tuple(items) if isinstance(model, tuple) else items


def _by_key(parts: list[Part]) -> dict[Any, list[Part]]:
    """For each key of any part, the parts that have it."""
    keys = dict.fromkeys(key for part in parts for key in part.value)
    return {key: [part.at(key) for part in parts if key in part.value] for key in keys}


def _by_name(entries: list[dict[str, Any]]) -> dict[tuple[str, int], dict[str, Any]]:
    """A name may be logged several times."""
    named: dict[tuple[str, int], dict[str, Any]] = {}
    for entry in entries:
        named[entry["name"], sum(name == entry["name"] for name, _ in named)] = entry
    return named


def _inside(whole: Any, key: Any) -> Any:
    return (
        UNKNOWN
        if whole is UNKNOWN or (isinstance(whole, dict) and key not in whole)
        else whole[key]
    )
