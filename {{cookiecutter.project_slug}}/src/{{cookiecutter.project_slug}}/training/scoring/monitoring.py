"""Checks, before a run starts, the scores that it is told to monitor."""

from typing import Any

from lightning.pytorch import Callback

from ...config import Config
from ...errors import InputError, suggest
from ..callbacks import may_log, monitors
from .metric_scores import higher_is_better, source_of
from .validation import require_logged

# Which names follow these is known only once the objective has run.
LOGGED_PREFIXES = ("train/", "val/", "lr", "samples_per_second", "data_wait_share")


def check_monitors(config: Config, metrics: dict[str, Any], callbacks: list[Callback]) -> None:
    """Refuses a name that nothing can log. The first validation checks the others."""
    if may_log(callbacks):
        return
    monitor, scores = config.checkpoint.monitor.removeprefix("val/"), ["loss", *metrics]
    if monitor != "loss" and not source_of(monitor, metrics):
        raise InputError(f"checkpoint.monitor={monitor} is no score. {suggest(monitor, scores)}")
    for monitor, callback in monitors(callbacks).items():
        if not monitor.startswith(LOGGED_PREFIXES):
            names = ["train/loss", "step", "epoch", *(f"val/{score}" for score in scores)]
            require_logged(monitor, callback, names)


def monitor_mode(config: Config, metrics: dict[str, Any]) -> str:
    """Whether the best value of `checkpoint.monitor` is its min or its max."""
    if config.checkpoint.mode != "auto":
        return config.checkpoint.mode
    return (
        "max"
        if higher_is_better(config.checkpoint.monitor.removeprefix("val/"), metrics)
        else "min"
    )
