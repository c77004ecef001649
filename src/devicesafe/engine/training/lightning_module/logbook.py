"""Stands in for `self.log`, and reduces the values over an epoch as Lightning does."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torchmetrics import Metric

from ....failures import InputError
from ..step.calling import as_number

Entry = dict[str, Any]  # one call of `log`. A dict, since ranks exchange only plain data
REDUCTIONS = ("mean", "sum", "max", "min")
_entries: ContextVar[list[Entry] | None] = ContextVar("entries", default=None)


@contextlib.contextmanager
def collecting_logs() -> Iterator[list[Entry]]:
    token = _entries.set(entries := [])  # type: ignore[var-annotated]
    try:
        yield entries
    finally:
        _entries.reset(token)


@torch.compiler.disable
def log(
    name: str,
    value: Any,
    prog_bar: bool = False,
    logger: bool | None = None,
    on_step: bool | None = None,
    on_epoch: bool | None = None,
    reduce_fx: Any = "mean",
    batch_size: int | None = None,
    **options: Any,
) -> None:
    """Takes the arguments of `LightningModule.log`. `sync_dist` is not needed."""
    reduction = getattr(reduce_fx, "__name__", str(reduce_fx)).lower().replace("avg", "mean")
    if reduction not in REDUCTIONS:
        raise InputError(f"self.log({name!r}): reduce_fx must be one of {', '.join(REDUCTIONS)}.")
    if (entries := _entries.get()) is not None:
        value = value.full_tensor() if isinstance(value, DTensor) else value
        entry = {"name": name, "value": value, "batch_size": batch_size, "reduction": reduction}
        entries.append(entry | {"on_step": on_step, "on_epoch": on_epoch, "logger": logger})


def name_metrics(entries: list[Entry], metrics: dict[str, Metric]) -> None:
    """Notes which values are a metric, or came straight from one, and detaches all of them."""
    for entry in entries:
        value = entry["value"]
        entry.update(metric=None, attribute=None, is_metric=isinstance(value, Metric))
        for name, metric in metrics.items():
            if value is metric or _holds(metric._forward_cache, value):
                entry.update(metric=name, attribute="_forward_cache")
            elif _holds(metric._computed, value):
                entry.update(metric=name, attribute="_computed")
        if entry["is_metric"] and entry["metric"] is None:
            raise InputError(f"self.log({entry['name']!r}): make that metric an attribute.")
        if entry["is_metric"]:
            value = value._forward_cache
            value = value if isinstance(value, Tensor) and value.numel() == 1 else None
        if value is not None or not entry["is_metric"]:
            value = as_number(value, f"self.log({entry['name']!r})")
        entry["value"] = value.detach().clone() if isinstance(value, Tensor) else value


def _holds(cache: Any, value: Any) -> bool:
    return cache is not None and cache is value


class Logbook:
    """The logs of one epoch, or of one validation. Sums stay on their device."""

    def __init__(self, is_training: bool) -> None:
        self.is_training = is_training
        self.totals: dict[str, list[Any]] = {}  # the reduction, the value so far, and its weight
        self.metrics: dict[str, str] = {}  # the module's metric behind a name
        self.to_reset: list[str] = []
        self.hidden: list[str] = []  # from the loggers

    def add(self, entries: list[Entry], batch_size: int | None) -> dict[str, Any]:
        """Returns the step's own values. `batch_size` is None for what an epoch's hook logs."""
        of_step = {}
        for entry in entries:
            by_step = self.is_training and batch_size is not None
            on_step = by_step if entry["on_step"] is None else entry["on_step"]
            on_epoch = not by_step if entry["on_epoch"] is None else entry["on_epoch"]
            name, is_both = entry["name"], on_step and on_epoch
            step_name, epoch_name = (f"{name}_step", f"{name}_epoch") if is_both else (name, name)
            if entry["logger"] is False:
                self.hidden += {step_name, epoch_name} - set(self.hidden)
            if entry["is_metric"] and entry["metric"] not in self.to_reset:
                self.to_reset.append(entry["metric"])
            if on_step and by_step and entry["value"] is not None:
                of_step[step_name] = entry["value"]
            if entry["is_metric"] and (on_epoch or not by_step):
                self.metrics[epoch_name] = entry["metric"]
            elif on_epoch or not by_step:
                self._accumulate(epoch_name, entry, entry["batch_size"] or batch_size or 1)
        return of_step

    def _accumulate(self, name: str, entry: Entry, weight: float) -> None:
        reduction = entry["reduction"]
        value = torch.as_tensor(entry["value"], dtype=torch.float64)
        value = value * weight if reduction == "mean" else value
        if name in self.totals:
            _, earlier, earlier_weight = self.totals[name]
            join = {"max": torch.maximum, "min": torch.minimum}.get(reduction, torch.add)
            value, weight = join(earlier.to(value.device), value), earlier_weight + weight
        self.totals[name] = [reduction, value, weight]

    def values(self, model: nn.Module) -> dict[str, float]:
        """Over all that was added. A metric that a hook has just reset is left out."""
        values = {
            name: float(total / weight if reduction == "mean" else total)
            for name, (reduction, total, weight) in self.totals.items()
        }
        for name, path in self.metrics.items():
            metric: Any = model.get_submodule(path)
            if metric.update_called or not metric._defaults:
                values[name] = float(as_number(metric.compute(), f"self.log({name!r})"))
        return values

    def reset_metrics(self, model: nn.Module) -> None:
        for path in self.to_reset:
            model.get_submodule(path).reset()  # type: ignore[operator]


def with_plain_names(values: dict[str, Any]) -> dict[str, Any]:
    """As in Lightning, a value that is logged by step and by epoch can be monitored by its name."""
    suffixes = ("_step", "_epoch")
    plain = {name.rpartition("_")[0]: values[name] for name in values if name.endswith(suffixes)}
    return plain | values
