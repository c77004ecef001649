"""Decides whether a stored run is the same experiment as this one, even if its data has moved."""

import os
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

from ....failures import InputError
from ...config import Config
from ...config.saved import changes, to_stored
from ..loading.schedule import Schedule
from .fingerprints import hash_contents, hash_listed, hash_sample
from .inputs import listed_files, possible_paths, targets
from .provenance import code_at, edited_files
from .source import Source

Differences = dict[str, tuple[Any, Any]]  # the old and the new value, by name
EDITED = object()  # the old value of code or files

# The statements of each module when this process first used it, by its name and its spec, which
# a reload replaces.
_imported: dict[str, tuple[Any, set[str]]] = {}


class Identity:
    """What defines an experiment: its config, its code, its files and its sample count."""

    def __init__(
        self, config: Config, train: Any = None, val: dict[str, Any] | None = None
    ) -> None:
        """Without the `Samples` of the sets, it goes by what the config names."""
        self.config, self.source = config, Source(config.package)
        self.samples, sets = train and len(train), {"train": train, **(val or {})}
        self.datasets = {f"data.{name}": sets[name] and sets[name].dataset for name in sets}
        sections = {"data": vars(config.data), "trainer": vars(config.trainer)}
        self.targets = targets(vars(config) | sections, config.package)

    @cached_property
    def contents(self) -> dict[str, str]:
        found = {path: hash_contents(path) for path in possible_paths(to_stored(self.config))}
        named = tuple(os.path.join(_absolute(path), "") for path in found if found[path])
        for key, dataset in self.datasets.items():
            files = {
                file for file in listed_files(dataset) if not (file + os.sep).startswith(named)
            }
            found[key] = hash_listed(sorted(files))
        return {path: digest for path, digest in found.items() if digest}

    @cached_property
    def fingerprints(self) -> dict[str, str | None]:
        """Weaker hashes, by which a run is compared with those of earlier releases."""
        return {path: hash_sample(path) for path in self.contents}

    @cached_property
    def stored(self) -> dict[str, Any]:
        """What checkpoints keep beside the config."""
        self._refuse_stale_imports()
        code = {name: hashes for name in self.targets if (hashes := self.source.hashes(name))}
        files = {"contents": self.contents, "fingerprints": self.fingerprints}
        return {"samples": self.samples, "code": code, **files}

    def schedule(self, state: dict[str, Any]) -> Schedule:
        """The schedule of a stored run, whose length stays if samples come or go."""
        from ..step.optimizers import with_run_length  # here, so that `sweep` needs no torch

        samples = state.get("first_samples") or state.get("samples") or self.samples or 1
        samples = max(samples, self.config.batch_size * self.config.drop_last)
        schedule = Schedule(self.config, samples)
        config = with_run_length(self.config, schedule.last_step)
        if schedule.is_open_ended and config.scheduler != self.config.scheduler:
            raise InputError("the scheduler needs the run's length: set trainer.max_steps.")
        return Schedule(config, samples)

    def differences(self, folder: Path, state: dict[str, Any]) -> Differences:
        """What makes the stored run another experiment. Edits do so once it has ended."""
        found, step = self.settings(state), state.get("global_step", 0)
        at_the_end = step >= self.schedule(state).last_step and not state.get("unvalidated")
        if state.get("finished") or at_the_end:
            found |= self.edits(folder, state)
        return found

    def settings(self, state: dict[str, Any]) -> Differences:
        """The keys that differ, other than by naming the same files in another place."""
        changed = changes(state["config"], self.schedule(state).config)
        return {key: pair for key, pair in changed.items() if not self._same_files(*pair, state)}

    def edits(self, folder: Path, state: dict[str, Any]) -> Differences:
        """How the code and the files have changed since the checkpoint was saved."""
        found: Differences = {}
        record = state if "code" in state else code_at(folder, state.get("global_step", 0))
        if files := edited_files(record, self.targets, self.source):
            found["code"] = EDITED, ", ".join(files)
        own = _absolute(folder / "checkpoints") + os.sep  # as with `--fresh init_from=...`
        paths = [path for path in self.contents if not _absolute(path).startswith(own)]
        edited = [path for path in paths if self._match(path, path, state) is False]
        if "fingerprints" not in state:  # nothing shows that moved files are the same
            moved = changes(state["config"], self.config).values()
            edited += [new for old, new in moved if new in paths and not os.path.exists(str(old))]
        if edited:
            found["data"] = EDITED, ", ".join(edited)
        if self.samples and state.get("samples", self.samples) != self.samples:
            found["training samples"] = state["samples"], self.samples
        return found

    def _match(self, old: str, new: str, state: dict[str, Any]) -> bool | None:
        """Whether `new` holds what `old` held. None if the run has no hash of that."""
        kind = "contents" if "contents" in state else "fingerprints"
        hashes = {_absolute(path): digest for path, digest in state.get(kind, {}).items()}
        digest = hashes.get(_absolute(old))
        return digest == getattr(self, kind)[new] if digest else None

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
        if new not in self.contents:
            return False
        if "fingerprints" not in state:  # the first release saved no hashes
            return hash_contents(old) in (None, self.contents[new])
        return _absolute(old) == _absolute(new) or bool(self._match(old, new, state))

    def _refuse_stale_imports(self) -> None:
        """Keeps the results of code in memory from being stored as those of its edited file."""
        for module, texts in (
            each for t in self.targets for each in self.source.used_by(t).items()
        ):
            spec = getattr(sys.modules.get(module.name), "__spec__", None)
            if not spec or module.name.startswith("__"):
                continue
            if _imported.get(module.name, [None])[0] is not spec:
                _imported[module.name] = spec, {each.text for each in module.statements}
            if not _imported[module.name][1].issuperset(texts):
                raise InputError(
                    f"{module.file} has been edited since this process imported it. Restart "
                    f"Python, or call importlib.reload on {module.name} and on what imports it."
                )


def describe_differences(differences: Differences) -> str:
    return ", ".join(
        f"the {key} in {new}" if old is EDITED else f"{key} ({old} -> {new})"
        for key, (old, new) in differences.items()
    )


def _absolute(path: str | Path) -> str:
    return os.path.abspath(os.path.expanduser(path))
