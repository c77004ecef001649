"""Finds the code and the files that a run uses. A config is given as a dict."""

import os
import re
from collections.abc import Iterator
from typing import Any

from ...package import Package

PARTS = ("model", "loss", "objective", "metrics", "init_from")
OPTIMIZATION = ("optimizer", "optimizers", "scheduler")


def targets(config: dict[str, Any], package: Package) -> list[str]:
    """Every `_target_` that takes part in training or validation."""
    blocks = [_data(config), *map(config.get, PARTS + OPTIMIZATION)]
    blocks.append(config.get("trainer", {}).get("callbacks"))
    return list(dict.fromkeys([package.objective, *targets_in(blocks)]))


def targets_in(blocks: Any) -> list[str]:
    return [text for key, text in _strings(blocks) if key == "_target_"]


def possible_paths(config: dict[str, Any]) -> set[str]:
    """Each string that could name input files. A dataset's cache is its output."""
    return {
        text
        for key, text in _strings([_data(config), *map(config.get, PARTS)])
        if key != "_target_" and "cache" not in key and "\0" not in text
        if re.search(r"\w", text) or re.search(r"root|dir|folder|path", key)  # else a separator
        if text.strip("/")
    }


def listed_files(value: Any, depth: int = 6) -> list[str]:
    """The files that a dataset keeps the paths of, as when it has read them from a table."""
    if isinstance(value, str | os.PathLike):
        return [os.path.abspath(value)] if os.path.isfile(value) else []
    if hasattr(value, "__getitem__") and hasattr(value, "__dict__"):  # a dataset, or one inside it
        value = [v for name, v in vars(value).items() if not re.search("cache|^log|^out", name)]
    elif isinstance(value, dict):
        value = list(value.values())
    if not (depth and isinstance(value, list | tuple)):
        return []
    if len(value) > 100 and not listed_files(value[0], depth - 1):  # samples, and not their paths
        return []
    return [file for item in value for file in listed_files(item, depth - 1)]


def _data(config: dict[str, Any]) -> dict[str, Any]:
    return config.get("data", {}) | {"test": None, "inferred": None}


def _strings(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yields each string in a nested value, with the innermost key above it."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _strings(item, str(name))
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item, key)
    elif isinstance(value, str):
        yield key, value
