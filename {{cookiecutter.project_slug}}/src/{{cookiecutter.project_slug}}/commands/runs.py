"""The `runs` command: compares runs. It imports no torch, so that it answers at once."""

import contextlib
import csv
import json
import math
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..config import Config
from ..config.saved import flatten
from ..errors import InputError, warn
from ..training.records.provenance import changed_source
from ..training.records.stored import read_json, read_state
from . import Outcome

DEFAULTS = dict(flatten(asdict(Config())))  # for keys that an older run did not have


@dataclass
class Run:
    folder: Path
    steps: int
    finished: bool
    settings: dict[str, Any]
    val: dict[str, Any]
    higher_is_better: bool  # for checkpoint.monitor
    changed_source: list[str]

    @property
    def monitor(self) -> str:
        return self.settings["checkpoint.monitor"].removeprefix("val/")

    @property
    def is_quick_look(self) -> bool:
        """Whether it overfits or limits validation, so that its scores are not comparable."""
        return any(self.settings[f"trainer.{key}_batches"] for key in ("overfit", "limit_val"))


def runs(folder: str = "runs", as_json: bool = False, best: bool = False) -> Outcome:
    """Lists the runs below `folder`, best first. With `best`, gives only the best checkpoint."""
    if not (root := Path(folder).expanduser()).is_dir():
        raise InputError(f"there is no folder {root}. `train` and `sweep` make runs.")
    found = read_runs(list(_folders(root)))
    if best:
        if (checkpoint := _best_checkpoint(found)) is None:
            raise InputError(f"no run in {root} has a best.ckpt yet.")
        return Outcome(json.dumps({"best": str(checkpoint)}) if as_json else str(checkpoint))
    if not as_json:
        return Outcome(table(found) if found else f"There is no run in {root}.")
    keys = _differing_keys(found)
    listed = [
        {
            "run_dir": str(run.folder),
            "steps": run.steps,
            "finished": run.finished,
            "settings": {key: _finite(run.settings.get(key)) for key in keys},
            "val": run.val,
        }
        for run in found
    ]
    return Outcome(json.dumps({"runs": listed}, default=str))


def read_runs(folders: list[Path]) -> list[Run]:
    """Reads the runs, and sorts them best first by the score that most of them monitor."""
    seen: dict[str, Any] = {}
    found = [_read(folder, state, seen) for folder in folders if (state := read_state(folder))]
    scored = Counter((run.monitor, run.higher_is_better) for run in found if run.monitor in run.val)
    monitor, descending = scored.most_common(1)[0][0] if scored else ("loss", False)

    def rank(run: Run) -> tuple[bool, bool, float]:
        score = run.val.get(monitor)
        return score is None, run.is_quick_look, (score or 0) * (-1 if descending else 1)

    return sorted(found, key=rank)


def table(found: list[Run]) -> str:
    """Formats a row per run: its steps, the settings that differ, its scores and notes."""
    columns = {
        "run": [str(run.folder) for run in found],
        "steps": [str(run.steps) for run in found],
    }
    for key in _differing_keys(found):
        columns[key] = [_cell(run.settings.get(key), "") for run in found]
    for name in dict.fromkeys(name for run in found for name in run.val if name != "samples"):
        columns[f"val/{name}"] = [_cell(run.val.get(name), ".5g") for run in found]
    columns[""] = [_notes(run) for run in found]
    padded = [
        [cell.ljust(max(map(len, [title, *cells]))) for cell in (title, *cells)]
        for title, cells in columns.items()
    ]
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))


def _folders(root: Path) -> Iterator[Path]:
    visited = set()
    for folder, folders, files in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:
            folders.clear()
            continue
        visited.add(real)
        if "config.yaml" in files or "checkpoints" in folders:
            yield Path(folder)
        folders[:] = sorted(set(folders) - {"checkpoints", "pictures", "tensorboard"})


def _read(folder: Path, state: dict[str, Any], seen: dict[str, Any]) -> Run:
    summary = read_json(folder / "summary.json") or {}
    steps = state.get("global_step", summary.get("steps", 0))
    val = summary.get("val", {}) if summary.get("steps") == steps else _logged_scores(folder, steps)
    settings = DEFAULTS | dict(flatten(state["config"]))
    finished = state.get("finished", bool(summary))
    run = Run(folder, steps, finished, settings, val, False, changed_source(folder, steps, seen))
    mode = state.get("monitor_mode", settings["checkpoint.mode"])
    # The first release did not store the mode, but it negated `best` where higher is better.
    negated = (state.get("best") or 0) * (val.get(run.monitor) or 0) < 0 and run.monitor != "loss"
    run.higher_is_better = negated if mode == "auto" else mode == "max"
    return run


def _logged_scores(folder: Path, steps: int) -> dict[str, Any]:
    """Reads from metrics.csv the scores of the last validation up to `steps`."""
    scores = {}
    with (
        contextlib.suppress(OSError, ValueError, KeyError, csv.Error),
        (folder / "metrics.csv").open(newline="", encoding="utf-8-sig") as file,
    ):
        for row in csv.DictReader(file):
            if row.get("val/loss") and float(row["step"]) <= steps:
                names = [name for name in row if str(name).startswith("val/") and row[name]]
                scores = {name.removeprefix("val/"): _finite(float(row[name])) for name in names}
    return scores


def _best_checkpoint(found: list[Run]) -> Path | None:
    """Prefers a run whose source is unchanged, since only that is sure to load as it trained."""
    usable = [run for run in found if run.val and (run.folder / "checkpoints/best.ckpt").exists()]
    if not usable:
        return None
    best = min(usable, key=lambda run: (run.is_quick_look, bool(run.changed_source)))
    if best is not usable[0]:
        warn(f"{usable[0].folder} scores better, but its source has changed since it trained.")
    return best.folder / "checkpoints/best.ckpt"


def _differing_keys(found: list[Run]) -> list[str]:
    """Lists the config keys in which the runs differ, other than through their run_dir."""

    def value(run: Run, key: str) -> Any:
        setting = run.settings.get(key)
        if key.startswith(("trainer.callbacks", "trainer.loggers")):
            return str(setting).replace(run.settings["run_dir"], "")
        return setting

    keys = dict.fromkeys(key for run in found for key in run.settings if key != "run_dir")
    return [key for key in keys if any(value(run, key) != value(found[0], key) for run in found)]


def _notes(run: Run) -> str:
    notes = {
        "unfinished": not run.finished,
        "quick look": run.is_quick_look,
        "source changed": run.changed_source,
    }
    return ", ".join(note for note, applies in notes.items() if applies)


def _cell(value: Any, number_format: str) -> str:
    return "-" if value is None else format(value, number_format)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
