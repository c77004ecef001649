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
from .groups import Group, group_runs
from .outcome import Outcome
from .ranking import Run, common_score, ranked


def runs(
    package: Package,
    folder: str = "runs",
    as_json: bool = False,
    best: bool = False,
    over: str | None = None,
) -> Outcome:
    """Lists the runs below `folder`, best first. With `best`, gives only the best checkpoint."""
    if not (root := Path(folder).expanduser()).is_dir():
        raise InputError(f"there is no folder {root}. `train` and `sweep` make runs.")
    found = read_runs(package, list(_folders(root)))
    if best and over is not None:
        raise InputError("--best names one checkpoint, so it does not go with --over.")
    if best:
        checkpoint = _best_checkpoint(found, root)
        return Outcome(json.dumps({"best": str(checkpoint)}) if as_json else str(checkpoint))
    keys, groups = _differing_keys(found), None
    if over is not None:
        groups = group_runs(found, [key.strip() for key in over.split(",")], keys)
    if not as_json and not found:
        return Outcome(f"There is no run in {root}.")
    if not as_json:
        return Outcome(table(found) if groups is None else _group_table(groups, len(found)))
    if groups is None and not (score := common_score(found)).name and score.remark:
        warn(score.remark)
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
    result = {"runs": listed} | ({} if groups is None else {"groups": list(map(_as_json, groups))})
    return Outcome(json.dumps(result, default=str))


def _as_json(group: Group) -> dict[str, Any]:
    means, spreads = group.statistics()
    settings = {key: _finite(value) for key, value in group.settings.items()}
    return {"settings": settings, "count": len(group.runs), "mean": means, "std": spreads}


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
    for name in _score_names(found):
        columns[_title(name)] = [_cell(run.scores.get(name), ".5g") for run in found]
    columns[""] = [_notes(run) for run in found]
    return _aligned(columns, common_score(found).remark)


def _group_table(groups: list[Group], runs: int) -> str:
    """Formats a row per group: its settings, and each score's mean and standard deviation."""
    columns = {"runs": [str(len(group.runs)) for group in groups]}
    for key in groups[0].settings if groups else ():
        columns[key] = [_cell(group.settings[key], "") for group in groups]
    for name in _score_names([run for group in groups for run in group.runs]):
        columns[_title(name)] = [
            f"{_cell(means.get(name), '.5g')} +/- {_cell(spreads.get(name), '.2g')}"
            for means, spreads in map(Group.statistics, groups)
        ]
    columns["first run"] = [str(group.runs[0].folder) for group in groups]
    left_out = runs - sum(len(group.runs) for group in groups)
    remark = f"Left out: {left_out} unfinished, quick, earlier or repeated run(s)."
    return _aligned(columns, remark if left_out else "")


def _score_names(found: list[Run]) -> list[str]:
    names = dict.fromkeys(name for run in found for name in run.scores)
    return [name for name in names if name.rpartition("/")[2] != "samples"]


def _title(score: str) -> str:
    return score if "/" in score else f"val/{score}"


def _aligned(columns: dict[str, list[str]], remark: str) -> str:
    padded = [
        [cell.ljust(max(map(len, [title, *cells]))) for cell in (title, *cells)]
        for title, cells in columns.items()
    ]
    rows = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
    return "\n".join(filter(None, [*rows, remark]))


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
