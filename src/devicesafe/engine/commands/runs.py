"""The `runs` command: compares runs. It imports no torch, so that it answers at once."""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...failures import InputError, warn
from ..package import Package
from ..training.records.source import Source
from ..training.records.stored import read_state
from .outcome import Outcome
from .ranking import Run, common_score, ranked


def runs(
    package: Package, folder: str = "runs", as_json: bool = False, best: bool = False
) -> Outcome:
    """Lists the runs below `folder`, best first. With `best`, gives only the best checkpoint."""
    if not (root := Path(folder).expanduser()).is_dir():
        raise InputError(f"there is no folder {root}. `train` and `sweep` make runs.")
    found = read_runs(package, list(_folders(root)))
    if best:
        checkpoint = _best_checkpoint(found, root)
        return Outcome(json.dumps({"best": str(checkpoint)}) if as_json else str(checkpoint))
    if not as_json:
        return Outcome(table(found) if found else f"There is no run in {root}.")
    if not (score := common_score(found)).name and score.remark:
        warn(score.remark)
    keys = _differing_keys(found)
    listed = [
        {
            "run_dir": str(run.folder),
            "steps": run.steps,
            "finished": run.finished,
            "settings": {key: _finite(run.settings.get(key)) for key in keys},
            "val": run.val,
            "best": run.best,
        }
        for run in found
    ]
    return Outcome(json.dumps({"runs": listed}, default=str))


def read_runs(package: Package, folders: list[Path]) -> list[Run]:
    """Reads the runs, and sorts them by their best steps' scores."""
    source = Source(package)
    return ranked(
        [Run(folder, state, source) for folder in folders if (state := read_state(folder))]
    )


def table(found: list[Run]) -> str:
    """Formats a row per run: its steps, the settings that differ, its best scores and notes."""
    columns = {
        "run": [str(run.folder) for run in found],
        "steps": [str(run.steps) for run in found],
    }
    for key in _differing_keys(found):
        columns[key] = [_cell(run.settings.get(key), "") for run in found]
    for name in dict.fromkeys(name for run in found for name in run.scores if name != "samples"):
        columns[f"val/{name}"] = [_cell(run.scores.get(name), ".5g") for run in found]
    columns[""] = [_notes(run) for run in found]
    padded = [
        [cell.ljust(max(map(len, [title, *cells]))) for cell in (title, *cells)]
        for title, cells in columns.items()
    ]
    rows = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
    return "\n".join(filter(None, [*rows, common_score(found).remark]))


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


def _best_checkpoint(found: list[Run], root: Path) -> Path:
    """Passes over a run whose network today's code would build differently."""
    usable = [run for run in found if run.best and (run.folder / "checkpoints/best.ckpt").exists()]
    if not usable:
        raise InputError(f"no run in {root} has a best.ckpt yet.")
    if not (score := common_score(usable)).name:
        raise InputError(score.remark)
    usable = ranked(usable)
    best = min(usable, key=lambda run: (run.is_quick_look, bool(run.edited_files("model"))))
    if best is not usable[0]:
        warn(f"{usable[0].folder} scores better, but its model's source has changed since.")
    return best.folder / "checkpoints/best.ckpt"


def _differing_keys(found: list[Run]) -> list[str]:
    """Lists the config keys in which the runs differ, other than through their run_dir."""

    def value(run: Run, key: str) -> Any:
        setting = run.settings.get(key)
        if key.startswith(("trainer.callbacks", "trainer.loggers")):
            return str(setting).replace(run.settings["run_dir"], "")
        return setting

    names = (key for run in found for key in run.settings)
    keys = dict.fromkeys(key for key in names if not key.startswith(("run_dir", "data.inferred")))
    return [key for key in keys if any(value(run, key) != value(found[0], key) for run in found)]


def _notes(run: Run) -> str:
    best_step = run.best["step"] if run.best else run.steps
    notes = {
        f"best at step {best_step}": best_step != run.steps,
        "unfinished": not run.finished,
        "quick look": run.is_quick_look,
        "source changed": run.edited_files(),
    }
    return ", ".join(note for note, applies in notes.items() if applies)


def _cell(value: Any, number_format: str) -> str:
    return "-" if value is None else format(value, number_format)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
