"""Gives a command the defaults of the stored run that it continues."""

import copy
import functools
from pathlib import Path
from typing import Any

from ...config import Config
from ...config.defaults import with_defaults
from ...config.loading import in_folder
from ...config.saved import from_stored
from .identity import Identity
from .provenance import is_restart
from .siblings import stored_siblings
from .stored import has_results, read_state


def as_begun(config: Config, fresh: bool) -> Config:
    """Fills in the defaults. A stored run keeps its rules, and what was inferred from its data."""
    today = _with(config, config.rules_version, None)
    if not (found := _stored_run(config)):
        return today
    folder, state = found
    stored = from_stored(state["config"])
    # Files that only the dataset names cannot be compared yet. The same ones infer the same again.
    unchecked = state.get("finished") and "data.train" in state.get("contents", {})
    inferred = None if unchecked else stored["data"].get("inferred")
    kept = _with(config, min(stored["rules_version"], config.rules_version), inferred)
    if kept == today:
        return today
    config = today if fresh and not is_restart(folder) else kept
    if folder != Path(config.run_dir).expanduser():
        config = in_folder(config, str(folder))
    config.default_run_dir = None  # so that no other run can get what was taken from this one
    return config


def _stored_run(config: Config) -> tuple[Path, dict[str, Any]] | None:
    """The folder and the state of the run that the command continues, under that run's rules."""
    default = Path(config.run_dir).expanduser()
    found = (
        stored_siblings(default) if config.has_default_run_dir else {default: read_state(default)}
    )
    states = {folder: state for folder, state in found.items() if state and has_results(folder)}
    stored = {folder: from_stored(state["config"]) for folder, state in states.items()}
    if not any(
        each["rules_version"] < config.rules_version or each["data"].get("inferred")
        for each in stored.values()
    ):
        return None  # there is nothing to take, so spare hashing the data

    under = functools.cache(lambda rules: Identity(_with(config, rules, None)))
    matches = []
    for folder, state in states.items():
        identity = under(rules := min(stored[folder]["rules_version"], config.rules_version))
        if not identity.differences(folder, state):
            edited = bool(identity.edits(folder, state))
            matches.append((not is_restart(folder), edited, rules, folder))
    return (folder := min(matches)[-1], states[folder]) if matches else None


def _with(config: Config, rules_version: int, inferred: dict[str, Any] | None) -> Config:
    config = copy.deepcopy(config)
    config.rules_version, config.data.inferred = rules_version, inferred
    return with_defaults(config)
