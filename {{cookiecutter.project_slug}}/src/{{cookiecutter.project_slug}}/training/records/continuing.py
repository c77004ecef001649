"""Gives a command the defaults of the stored run that it continues."""

import copy
from pathlib import Path

from ...config import Config
from ...config.defaults import with_defaults
from ...config.saved import changes, from_stored
from .siblings import stored_siblings
from .stored import has_results, read_state


def as_begun(config: Config, fresh: bool) -> Config:
    """Fills in the defaults. A stored run keeps its rules, and what was inferred from its data."""
    folder = Path(config.run_dir).expanduser()
    states = stored_siblings(folder) if config.has_default_run_dir else {folder: read_state(folder)}
    for path, state in states.items():
        if state and has_results(path) and not fresh:
            stored, earlier = from_stored(state["config"]), copy.deepcopy(config)
            earlier.rules_version = stored["rules_version"]
            earlier.data.inferred = stored["data"].get("inferred")
            if not changes(stored, earlier := with_defaults(earlier)):
                return earlier
    return with_defaults(config)
