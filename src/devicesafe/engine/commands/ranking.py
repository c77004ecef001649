"""Ranks stored runs by their best steps, on a score that means the same in all of them."""

import contextlib
import os
from collections import Counter
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import MISSING

from ...failures import InputError
from ..config import Config
from ..config.saved import flatten, from_stored, metrics_by_name
from ..config.targets import locate
from ..training.records.earlier_source import is_unedited
from ..training.records.inputs import targets, targets_in
from ..training.records.provenance import code_at, edited_files
from ..training.records.source import Source
from ..training.records.stored import (
    best_validation,
    logged_scores,
    read_checkpoint_state,
    read_json,
)

# For keys that an older run did not have.
DEFAULTS = {key: value for key, value in flatten(asdict(Config())) if value != MISSING}


class Run:
    def __init__(self, folder: Path, state: dict[str, Any], source: Source) -> None:
        self.folder, self.source, self.config = folder, source, from_stored(state["config"])
        self.package = source.package
        self.settings = DEFAULTS | dict(flatten(self.config))
        self.monitor: str = self.settings["checkpoint.monitor"].removeprefix("val/")
        summary = read_json(folder / "summary.json") or {}
        self.steps: int = state.get("global_step", summary.get("steps", 0))
        self.finished: bool = state.get("finished", bool(summary))
        is_current = summary.get("steps") == self.steps
        self.val = summary.get("val", {}) if is_current else logged_scores(folder, self.steps)
        best = read_checkpoint_state(folder, "best")
        self.best = best_validation(folder, best) if best else summary.get("best")
        self.state = best or state
        self.scores = dict(self.best["val"] if self.best else self.val)
        if best and best["best"] is not None:  # a callback's score is not among the others
            negated = best.get("monitor_mode") == "max"
            self.scores.setdefault(self.monitor, -best["best"] if negated else best["best"])

    @property
    def is_quick_look(self) -> bool:
        """Whether it overfits or limits validation, so that its scores are not comparable."""
        return any(self.settings[f"trainer.{key}_batches"] for key in ("overfit", "limit_val"))

    @cached_property
    def start(self) -> dict[str, Any]:
        return code_at(self.folder, self.steps)

    def edited_files(self, key: str | None = None) -> list[str]:
        """The files that have changed since it trained, of all its parts or of one."""
        names = targets_in(self.config.get(key)) if key else targets(self.config, self.package)
        return edited_files(self.start, names, self.source)

    def metric(self, score: str) -> str | None:
        """The name of the metric that gives `score`, such as r2 for r2_0."""
        names = metrics_by_name(self.config.get("metrics"))
        return max((name for name in names if f"{score}_".startswith(f"{name}_")), default=None)

    def definition(self, score: str) -> list[Any]:
        """The blocks that decide what a score means."""
        config = self.config
        name, _, rest = score.partition("/")
        if block := (config["data"].get("other_val") or {}).get(name):
            return [block, *self.definition(rest)]
        if metric := self.metric(score):
            return [metrics_by_name(config["metrics"])[metric]]
        objective = config.get("objective") or {"_target_": self.package.objective}
        return [objective, config.get("loss") or {"_target_": config["model"]["_target_"]}]

    def validation_data(self) -> list[Any]:
        data = self.config["data"]
        bits = (data.get("inferred") or {}).get("bits") or 16
        # The last stands for the files that the dataset lists, and the config does not name.
        keys = ("val", "collate", "val_share", "folds", "fold", "module")
        return [*map(data.get, keys), bits, "data.val"]

    def higher_is_better(self, score: str) -> bool | None:
        """None if this run does not say."""
        mode = self.state.get("monitor_mode", self.settings["checkpoint.mode"])
        if score == self.monitor and mode != "auto":
            return mode == "max"
        if not (metric := self.metric(score)):
            return False if score in ("loss", self.monitor) else None
        if score == self.monitor:  # the first release only negated `best` where higher is better
            return (self.state.get("best") or 0) * (self.scores.get(score) or 0) < 0
        (block,) = self.definition(score)
        if block["_target_"].startswith("torch.nn.") and block["_target_"].endswith("Loss"):
            return False
        if "higher_is_better" in self.state:
            return self.state["higher_is_better"].get(metric)
        if block["_target_"].startswith(("torchmetrics.", f"{self.package.name}.metrics.")):
            with contextlib.suppress(InputError):  # earlier releases did not store it
                return getattr(locate(block, "metrics"), "higher_is_better", None)
        return None


class Score(NamedTuple):
    name: str | None  # None if no score is comparable
    higher_is_better: bool = False
    remark: str = ""


def ranked(runs: list[Run]) -> list[Run]:
    """Sorts best first, with quick looks and runs without a score last."""
    score = common_score(runs)

    def rank(run: Run) -> tuple[bool, bool, float]:
        value = run.scores.get(score.name)
        sign = -1 if score.higher_is_better else 1
        return value is None, run.is_quick_look, sign * (value or 0)

    return sorted(runs, key=rank)


def common_score(runs: list[Run]) -> Score:
    """The first comparable of: the monitored scores, the other metrics, and the loss."""
    scored = [run for run in runs if run.scores]
    if not (scored := [run for run in scored if not run.is_quick_look] or scored):
        return Score(None)
    first, *others = scored = sorted(scored, key=lambda run: ("code" not in run.state, run.folder))
    for run in others:
        if not _alike(first, run, first.validation_data(), run.validation_data()):
            return _no_score(f"{first.folder} and {run.folder} were validated on different data")
    monitors = [name for name, _ in Counter(run.monitor for run in scored).most_common()]
    reason = ""
    for name in dict.fromkeys([*monitors, *filter(first.metric, first.scores), "loss"]):
        unlike = [
            run
            for run in scored
            if name not in run.scores
            or not _alike(first, run, first.definition(name), run.definition(name))
        ]
        if unlike:
            other = others[0] if unlike[0] is first else unlike[0]
            reason = reason or f"{name} is not the same score in {first.folder} and {other.folder}"
            continue
        asked = [run for run in scored if run.monitor == name] or scored
        directions = {run.higher_is_better(name) for run in asked} - {None}
        if len(directions) == 1:
            remark = f"Ranked by {name}, since {reason}." if reason else ""
            return Score(name, bool(directions.pop()), remark)
        reason = reason or f"the runs do not agree on whether a higher {name} is better"
    return _no_score(f"{reason}, and they share no metric with a direction")


def _no_score(reason: str) -> Score:
    remedy = "Compare them with `evaluate`, on the same data and with the same metric."
    return Score(None, remark=f"The runs cannot be ranked: {reason}. {remedy}")


def _alike(one: Run, other: Run, ours: Any, theirs: Any) -> bool:
    """Whether two runs' blocks mean the same, by their settings, their code and their files."""
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        return all(_alike(one, other, *pair) for pair in zip(ours, theirs, strict=True))
    if isinstance(ours, dict) and isinstance(theirs, dict):
        same_keys = all(_alike(one, other, ours.get(key), theirs.get(key)) for key in ours | theirs)
        return same_keys and _same_code(one, other, ours.get("_target_"))
    if isinstance(ours, str) and isinstance(theirs, str):
        for kind in ("contents", "fingerprints"):
            hashes = one.state.get(kind, {}).get(ours), other.state.get(kind, {}).get(theirs)
            if all(hashes):
                return hashes[0] == hashes[1]
        return os.path.normpath(ours) == os.path.normpath(theirs)
    return ours == theirs


def _same_code(one: Run, other: Run, target: str | None) -> bool:
    if target is None:
        return True
    if "code" in one.state and "code" in other.state:
        return one.state["code"].get(target) == other.state["code"].get(target)
    ours, theirs = one.start.get("source", {}), other.start.get("source", {})
    modules = [m for m in one.source.used_by(target) if m.file in ours and m.file in theirs]
    return all(
        ours[module.file] == theirs[module.file]
        or (is_unedited(module, ours[module.file]) and is_unedited(module, theirs[module.file]))
        for module in modules
    )
