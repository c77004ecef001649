"""Checks the names that best.ckpt and callbacks monitor, before the run starts."""

import re
from collections.abc import Iterable
from typing import Any

from lightning.pytorch import Callback

from ....failures import InputError, suggest
from ...config import Config
from ..scoring.metric_scores import higher_is_better, source_of
from ..scoring.validation import require_logged
from .callbacks import may_log, monitors

# Names with these prefixes can be checked only once the objective has run.
LOGGED_PREFIXES = ("train/", "val/", "lr", "samples_per_second", "data_wait_share")


def check_monitors(config: Config, metrics: dict[str, Any], callbacks: list[Callback]) -> None:
    """Refuses a monitored name that nothing can log. The first validation checks the rest."""
    if may_log(callbacks):
        return
    sets = tuple(f"{name}/" for name in ("val", *(config.data.other_val or ())))
    monitor, scores = config.checkpoint.monitor.removeprefix("val/"), ["loss", *metrics]
    may_be_a_loss_term = config.checkpoint.monitor.startswith(sets)
    if monitor != "loss" and not source_of(monitor, metrics) and not may_be_a_loss_term:
        raise unknown_monitor(monitor, scores)
    for monitor, callback in monitors(callbacks).items():
        if not monitor.startswith(LOGGED_PREFIXES + sets):
            names = ["train/loss", "step", "epoch", *(f"val/{score}" for score in scores)]
            require_logged(monitor, callback, names)


def unknown_monitor(monitor: str, scores: Iterable[str]) -> InputError:
    hint = suggest(monitor, scores)
    if not monitor.startswith("val/"):
        hint += f" For a term of the loss, write val/{monitor}."
    return InputError(f"checkpoint.monitor={monitor} is not a validation metric. {hint}")


def monitor_mode(config: Config, metrics: dict[str, Any], objective: Any) -> str:
    """Returns "min" or "max": which value of `checkpoint.monitor` is best."""
    if config.checkpoint.mode != "auto":
        return config.checkpoint.mode
    monitor = config.checkpoint.monitor
    first, _, rest = monitor.partition("/")
    score = rest if first in ("val", *(config.data.other_val or ())) else monitor
    higher, of_module = higher_is_better(score, metrics), getattr(objective, "directions", None)
    if of_module and (known := of_module.get(score, of_module.get(f"val/{score}"))) is not None:
        return "max" if known else "min"
    may_be_logged = config.trainer.callbacks or of_module is not None
    if not (source_of(score, metrics) or score != monitor or may_be_logged):
        return "min"  # it is the loss, or else `check_monitors` refuses it
    # A callback's value, or a term that the objective logs beside its loss, may be an accuracy.
    if not source_of(score, metrics) and not _is_a_loss(score, config):
        higher = None
    if higher is None and not config.has_first_rules:
        raise InputError(
            f"{monitor} does not say whether higher is better, so best.ckpt could be the worst "
            "step. Set checkpoint.mode to min or max."
        )
    return "max" if higher else "min"


def _is_a_loss(score: str, config: Config) -> bool:
    """Whether it is called a loss, or is one of the terms that `WeightedSum` adds up."""
    terms = (config.loss or {}).get("terms")
    return "loss" in re.split(r"[/_]", score) or (isinstance(terms, dict) and score in terms)
