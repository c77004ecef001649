"""`runs --over`: each score's mean and spread, over runs that differ only in some keys."""

import json
import re
import statistics
from typing import Any, NamedTuple

from ...failures import InputError, suggest
from .ranking import Run, common_score

# A run continues after a change to these, so they do not make it another experiment.
HARDWARE = re.compile(
    r"workers|trainer\.(strategy|accelerator|devices|num_nodes|compile|shard|timeout|loggers)\b.*"
)


class Group(NamedTuple):
    settings: dict[str, Any]  # in which the groups differ
    runs: list[Run]

    def statistics(self) -> tuple[dict[str, float | None], dict[str, float | None]]:
        """The mean and the sample standard deviation. A run without a score leaves both None."""
        means: dict[str, float | None] = {}
        spreads: dict[str, float | None] = {}
        for name in dict.fromkeys(name for run in self.runs for name in run.scores):
            values: list[Any] = [run.scores.get(name) for run in self.runs]
            is_complete = None not in values
            means[name] = statistics.fmean(values) if is_complete else None
            has_spread = is_complete and len(values) > 1
            spreads[name] = float(statistics.stdev(values)) if has_spread else None
        return means, spreads


def is_counted(run: Run) -> bool:
    """Unfinished runs would lower a mean, and those that `--fresh` has moved aside count twice."""
    is_earlier = re.fullmatch(r"earlier-\d+", run.folder.name)
    return run.finished and not run.is_quick_look and not is_earlier


def group_runs(runs: list[Run], over: list[str], differing: list[str]) -> list[Group]:
    """Best first, if the groups cover the same values of `over` and share a score."""
    known = {key for run in runs for key in run.settings}
    for key in over if runs else ():
        if key not in known:
            raise InputError(f"--over names {key}, which no run has. {suggest(key, known)}")
    keys = [key for key in differing if not HARDWARE.fullmatch(key)]
    keys = [key for key in keys if not any(_follows(key, other, runs) for other in over)]
    groups: dict[str, Group] = {}
    for run in sorted(filter(is_counted, runs), key=lambda run: run.folder):
        settings = {key: run.settings.get(key) for key in keys}
        identity = json.dumps([settings, _code_and_data(run, over)], default=str, sort_keys=True)
        group = groups.setdefault(identity, Group(settings, []))
        if _values(run, over) not in [_values(other, over) for other in group.runs]:
            group.runs.append(run)  # else it is the same experiment again, as on other devices
    return _ranked(list(groups.values()), over)


def _follows(key: str, other: str, runs: list[Run]) -> bool:
    """Whether a key is the other, or refers to it, as `model.seed: ${seed}` does."""
    return all(run.settings.get(key) == run.settings.get(other) for run in runs)


def _values(run: Run, over: list[str]) -> str:
    return json.dumps([run.settings.get(key) for key in over], default=str)


def _code_and_data(run: Run, over: list[str]) -> list[Any]:
    """Runs from before and after an edit are not averaged. A fold changes the listed files."""
    varied = [run.settings.get(key) for key in over]
    contents = run.state.get("contents", {})
    named = [h for path, h in contents.items() if path not in varied and path[:5] != "data."]
    code = {name: h for name, h in run.state.get("code", {}).items() if name not in varied}
    return [code, sorted(named)]


def _ranked(groups: list[Group], over: list[str]) -> list[Group]:
    covered = [sorted(_values(run, over) for run in group.runs) for group in groups]
    if any(values != covered[0] for values in covered):
        return groups
    score = common_score([min(group.runs, key=lambda run: _values(run, over)) for group in groups])

    def rank(group: Group) -> tuple[bool, float]:
        mean = group.statistics()[0].get(score.name or "")
        return mean is None, (mean or 0) * (-1 if score.higher_is_better else 1)

    return sorted(groups, key=rank)
