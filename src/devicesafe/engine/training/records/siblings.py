"""Picks a run's folder when the config sets none: runs/default, or runs/default+lr=0.001."""

import glob
import itertools
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from .identity import EDITED, Differences, Identity
from .provenance import is_restart
from .stored import has_results, read_state


def choose_folder(default: Path, identity: Identity, taken: Collection[Path] = ()) -> Path:
    """Returns the folder that holds this experiment, or else a free one. It writes nothing.

    `taken` are folders that looked free, but that another process has claimed since.
    """
    states = stored_siblings(default)
    same = [folder for folder, state in states.items() if not identity.differences(folder, state)]

    def preference(folder: Path) -> tuple[bool, ...]:
        return has_results(folder), is_restart(folder), not identity.edits(folder, states[folder])

    if same:
        return max(same, key=preference)
    if default not in states:
        return default
    name = f"{default.name}+{_label(identity.differences(default, states[default]))}"
    numbered = (default.with_name(f"{name}+{number}") for number in itertools.count(2))
    candidates = itertools.chain([default, default.with_name(name)], numbered)
    return next(path for path in candidates if path not in taken and not has_results(path))


def stored_siblings(default: Path) -> dict[Path, dict[str, Any]]:
    """The state of the run in the default folder, and of each run beside it."""
    siblings = sorted(default.parent.glob(f"{glob.escape(default.name)}+*"))
    return {folder: state for folder in (default, *siblings) if (state := read_state(folder))}


def safe_name(text: str) -> str:
    """Makes text safe for a folder's name on any system, and for a shell without quotes."""
    return re.sub(r"[^\w.=-]+", "_", text, flags=re.ASCII).strip("_")


def _label(differences: Differences) -> str:
    """Names a folder after the first three changed settings. The name need not be unique."""
    implied = {"training samples", "rules_version"}
    if "rules_version" in differences:
        implied.add("trainer.sync_batchnorm")
    named = {key: pair for key, pair in differences.items() if key not in implied}
    settings = {key: pair for key, pair in named.items() if pair[0] is not EDITED}
    differences = settings or named or differences
    new_blocks = tuple(key.removesuffix("_target_") for key in differences if "._target_" in key)
    parts = []
    for key, (old, new) in differences.items():
        *block, name = key.split(".")
        if name == "_target_":
            name, new = block[-1], str(new).rpartition(".")[2]
        elif old is EDITED:
            new = Path(new).name
        elif key.startswith(new_blocks):
            continue
        parts.append(f"{safe_name(name)}={safe_name(str(new))[-40:]}")
    return "+".join(list(dict.fromkeys(parts))[:3])[:100]
