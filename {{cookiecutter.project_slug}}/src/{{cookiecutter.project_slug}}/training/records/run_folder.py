"""Claims a run folder, and finds the step from which its run resumes."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...config.saved import HEADER, to_yaml
from ...errors import InputError, warn
from ..checkpoints import read_checkpoint
from ..supervision.schedule import Schedule, total_steps
from .atomic import replacing, reporting_os_errors, unused_name
from .identity import Identity
from .lock import FolderTaken, lock_folder
from .provenance import is_restart, record_start, warn_of_changed_source
from .stored import has_results, read_state

FRESH_REMEDY = "To train from the start, add --fresh."


class Position(NamedTuple):
    """How far the run in a folder has got."""

    step: int = 0
    finished: bool = False
    best: float | None = None  # the score of best.ckpt, negated where higher is better


class RunFolder:
    def __init__(
        self, schedule: Schedule, identity: Identity, fresh: bool, monitor_mode: str
    ) -> None:
        self.schedule, self.config = schedule, schedule.config
        self.identity, self.fresh, self.monitor_mode = identity, fresh, monitor_mode
        self.path = Path(self.config.run_dir).expanduser()
        self.last = self.path / "checkpoints" / "last.ckpt"
        self.best = self.path / "checkpoints" / "best.ckpt"
        self.metrics = self.path / "metrics.csv"
        self.summary = self.path / "summary.json"

    @contextlib.contextmanager
    def claim(self) -> Iterator[Position]:
        """Locks the folder for the block, records this start, and yields the position."""
        lock = lock_folder(self.path)
        try:
            chosen = self.config.has_default_run_dir and has_results(self.path)
            if chosen and (state := read_state(self.path)):
                # Another experiment may have saved here since the folder was chosen.
                self._refuse_changes(state, self.last)
            if self.fresh and not is_restart(self.path):
                self._move_aside()
            position = self._position()
            warn_of_changed_source(self.path, position.step, FRESH_REMEDY)
            if not position.finished:
                with replacing(self.path / "config.yaml") as file:
                    file.write(to_yaml(self.config))
                record_start(self.path, self.config, position.step)
            yield position
        finally:
            lock.release()

    def _move_aside(self) -> None:
        """Moves the earlier run into earlier-N/ inside this folder, so the lock still holds."""
        if not (read_state(self.path) or self.last.exists() or self.best.exists()):
            return
        if Path.cwd().is_relative_to(self.path.resolve()):
            raise InputError(f"--fresh would move the whole project out of run_dir={self.path}.")
        entries = [path for path in self.path.glob("[!.]*") if not self._stays_in_place(path)]
        earlier = unused_name(self.path / "earlier")
        with reporting_os_errors(earlier):
            earlier.mkdir()
            for path in sorted(entries, key=lambda path: path.name == "config.yaml"):
                path.rename(earlier / path.name)
        print(f"Moved the earlier run to {earlier}", flush=True)

    def _stays_in_place(self, entry: Path) -> bool:
        """Whether `--fresh` leaves an entry in place, as it holds input data or other runs."""
        if entry == self.last.parent:
            return False
        inputs = (Path(name).expanduser().resolve() for name in self.identity.fingerprints)
        if any(path.is_relative_to(entry.resolve()) for path in inputs):
            return True
        return entry.is_dir() and any(
            read_state(file.parent) for file in entry.rglob("config.yaml")
        )

    def _position(self) -> Position:
        """Reads the position from last.ckpt, or from best.ckpt if that is the only checkpoint."""
        checkpoint, scores = None, []
        for path in (self.best, self.last):  # read both, so that a damaged one is reported
            if path.exists():
                checkpoint, newest = read_checkpoint(path), path
                scores += [] if checkpoint["best"] is None else [checkpoint["best"]]
        if checkpoint is None:
            self._protect_earlier_files()
            return Position()
        self._refuse_changes(checkpoint, newest)
        if (old_mode := checkpoint.get("monitor_mode", self.monitor_mode)) != self.monitor_mode:
            raise InputError(
                f"the run in {self.path} kept the {old_mode} of {self.config.checkpoint.monitor} "
                f"as its best, but the metric now asks for the {self.monitor_mode}. {FRESH_REMEDY}"
            )
        for text in self.identity.file_warnings(checkpoint):
            warn(f"{text} {FRESH_REMEDY}")
        if newest == self.best:
            with self.best.open("rb") as source, replacing(self.last) as file:
                shutil.copyfileobj(source, file)
        limits, goal = checkpoint["config"]["trainer"], self.schedule.last_step
        old_goal = total_steps(
            limits["max_steps"], limits.get("max_epochs"), self.schedule.epoch_steps
        )
        step, ended_early = checkpoint["global_step"], checkpoint["finished"] and goal <= old_goal
        # After a kill, best.ckpt may be from a later step than last.ckpt, and better.
        return Position(step, step >= goal or ended_early, min(scores, default=None))

    def _protect_earlier_files(self) -> None:
        """Before a start from step 0, moves old logs aside, or refuses to overwrite files."""
        saved = self.path / "config.yaml"
        if not (saved.is_file() and saved.read_bytes().startswith(HEADER)):
            for path in (saved, self.metrics, self.summary):
                if path.exists():
                    raise InputError(f"your file {path} would be overwritten: set another run_dir.")
        elif self.summary.exists():
            raise InputError(
                f"{self.path} holds the logs of a finished run, but not its checkpoints. "
                "Add --fresh to move them aside, or set another run_dir."
            )
        elif self.metrics.exists() and len(self.metrics.read_bytes().splitlines()) > 1:
            earlier = unused_name(self.path / "earlier")
            with reporting_os_errors(earlier):
                earlier.mkdir()
                shutil.copy(saved, earlier)
                for path in (self.metrics, self.path / "tensorboard", self.path / "pictures"):
                    if path.exists():
                        path.rename(earlier / path.name)
            warn(f"there is no checkpoint, so the run starts again. Its logs are now in {earlier}.")

    def _refuse_changes(self, checkpoint: dict[str, Any], path: Path) -> None:
        """Raises if the checkpoint is of a different experiment."""
        if differences := self.identity.differences(checkpoint):
            described = [f"{key} ({old} -> {new})" for key, (old, new) in differences.items()]
            raise FolderTaken(
                f"{self.path} holds another experiment, which differs in {', '.join(described)}. "
                f"Add --fresh to move it aside, or set a new run_dir. There, init_from={path} "
                "starts from these weights."
            )
