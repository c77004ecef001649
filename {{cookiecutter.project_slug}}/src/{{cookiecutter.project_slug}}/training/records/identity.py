"""Decides whether a stored run is the same experiment as this one, even if its data has moved."""

import contextlib
import hashlib
import itertools
import math
import os
import re
from dataclasses import asdict
from typing import Any

from ...config import Config
from ...config.saved import changes

# Limits on what a fingerprint reads, so that a huge dataset does not delay the start.
MAX_FOLDERS, MAX_FILES, MAX_BYTES = 5000, 1000, 64_000_000


class Identity:
    """What defines an experiment: its config, its sample count and hashes of its input files."""

    def __init__(self, config: Config, samples: int) -> None:
        self.config, self.samples = config, samples
        inputs = [asdict(config.data) | {"test": None}, config.model, config.init_from]
        found = {text: fingerprint(text) for text in set(_possible_paths(inputs))}
        # Checkpoints keep these, to recognise the same files under another path.
        self.fingerprints = {path: digest for path, digest in found.items() if digest}

    def differences(self, state: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
        """Returns (old, new) for each setting that makes the stored run a different experiment."""
        found = {
            key: (old, new)
            for key, (old, new) in changes(state["config"], self.config).items()
            if not self._same_files(old, new, state)
        }
        if state.get("samples", self.samples) != self.samples:
            found["training samples"] = state["samples"], self.samples
        return found

    def file_warnings(self, state: dict[str, Any]) -> list[str]:
        """Returns warnings about input files that have moved or changed since the run was saved."""
        moved = [
            f"{key}={new} is assumed to hold the files that were in {old}."
            for key, (old, new) in changes(state["config"], self.config).items()
            if os.path.normpath(str(old)) != os.path.normpath(str(new))
        ]
        return moved + [
            f"the contents of {path} have changed since the run was saved."
            for path, digest in state.get("fingerprints", {}).items()
            if self.fingerprints.get(path, digest) != digest
        ]

    def _same_files(self, old: Any, new: Any, state: dict[str, Any]) -> bool:
        """Whether two values of a setting are equal, or are paths to the same contents."""
        if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
            old, new = list(old.values()), [new[name] for name in old]
        if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
            return all(self._same_files(*pair, state) for pair in zip(old, new, strict=True))
        if old == new or not (isinstance(old, str) and isinstance(new, str)):
            return old == new
        if os.path.normpath(old) == os.path.normpath(new):
            return True
        if new not in self.fingerprints:
            return False
        if "fingerprints" in state:
            return state["fingerprints"].get(old) == self.fingerprints[new]
        # The first release saved no hashes. If the old path is gone, trust the sample count.
        return fingerprint(old) in (None, self.fingerprints[new])


def fingerprint(path: str) -> str | None:
    """Hashes a file, or a folder's file names and a sample of its contents.

    Returns None if there is no file at or below `path`.
    """
    root = os.path.expanduser(path)
    names = [""] if os.path.isfile(root) else []
    for folder, folders, files in itertools.islice(os.walk(root, followlinks=True), MAX_FOLDERS):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        prefix = os.path.relpath(folder, root).replace(os.sep, "/")  # the same hash on Windows
        names += [f"/{prefix}/{name}" for name in sorted(files) if not name.startswith(".")]
    if not names:
        return None
    digest = hashlib.sha256(os.fsencode("\0".join(names)))
    sampled = names[:: math.ceil(len(names) / MAX_FILES)]
    for name in filter(os.path.isfile, (root + name for name in sampled)):  # a pipe would block
        with contextlib.suppress(OSError), open(name, "rb") as file:
            digest.update(b"%d " % os.path.getsize(name) + file.read(MAX_BYTES // len(sampled)))
    return digest.hexdigest()


def _possible_paths(value: Any) -> list[str]:
    """Returns each string in a nested value that could be a path."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [text for item in items for text in _possible_paths(item)]
    may_be_a_path = isinstance(value, str) and re.search(r"\w", value) and "\0" not in value
    return [value] if may_be_a_path else []  # a lone / is more likely a separator
