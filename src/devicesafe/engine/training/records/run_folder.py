"""Claims a run folder, and finds the step from which its run resumes."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ....failures import InputError, warn
from ...config.saved import to_yaml
from ...system.atomic import replacing, reporting_os_errors, unused_name
from ..loading.schedule import Schedule, total_steps
from .checkpoints import read_checkpoint
from .identity import Identity, describe_differences
from .lock import FolderTaken, lock_folder
from .provenance import is_restart, record_start
from .stored import best_validation, has_results, is_run_folder, read_state

FRESH_REMEDY = "To train from the start, add --fresh."


class Position(NamedTuple):
    """How far the run in a folder has got."""

    step: int = 0
    finished: bool = False
    best: float | None = None  # the score of best.ckpt, negated where higher is better
    best_validation: dict[str, Any] | None = None  # its `step`, and its `val` scores
    best_is_stale: bool = False  # whether the code or the data has changed since it was scored
    unvalidated: dict[str, Any] | None = None  # what the step's failed validation left to do
    stream: dict[str, Any] | None = None  # where its last batch lies in a stream


class RunFolder:
    def __init__(
        self, schedule: Schedule, stored: dict[str, Any], fresh: bool, monitor_mode: str
    ) -> None:
        """`stored` is `Identity.stored`."""
        self.schedule, self.config = schedule, schedule.config
        self.stored, self.fresh, self.monitor_mode = stored, fresh, monitor_mode
        self.path = Path(self.config.run_dir).expanduser()
        self.last = self.path / "checkpoints" / "last.ckpt"
        self.best = self.path / "checkpoints" / "best.ckpt"
        self.metrics = self.path / "metrics.csv"
        self.summary = self.path / "summary.json"

    @contextlib.contextmanager
    def claim(self, identity: Identity) -> Iterator[Position]:
        """Locks the folder for the block, records this start, and yields the position."""
        lock = lock_folder(self.path)
        try:
            chosen = self.config.has_default_run_dir and has_results(self.path)
            if chosen and (state := read_state(self.path)):
                # Another experiment may have saved here since the folder was chosen.
                self._refuse_changes(identity, state, self.last)
            if self.fresh and not is_restart(self.path):
                self._move_aside()
            position = self._position(identity)
            if not position.finished:
                with replacing(self.path / "config.yaml") as file:
                    file.write(to_yaml(self.config))
                record_start(self.path, self.config, position.step, self.stored["code"])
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
        inputs = (Path(name).expanduser().resolve() for name in self.stored["contents"])
        if any(path.is_relative_to(entry.resolve()) for path in inputs):
            return True
        return entry.is_dir() and any(
            read_state(file.parent) for file in entry.rglob("config.yaml")
        )

    def _position(self, identity: Identity) -> Position:
        """Reads the position from last.ckpt, or from best.ckpt if that is the only checkpoint."""
        # Both are read, so that a damaged one is reported.
        saved: dict[Path, dict[str, Any]] = {
            path: read_checkpoint(path) | dict.fromkeys(["state_dict", "optimizer_states"])
            for path in (self.best, self.last)
            if path.exists()
        }
        if not saved:
            self._protect_earlier_files()
            return Position()
        newest, checkpoint = list(saved.items())[-1]
        self._refuse_changes(identity, checkpoint, newest)
        if (old_mode := checkpoint.get("monitor_mode", self.monitor_mode)) != self.monitor_mode:
            raise InputError(
                f"the run in {self.path} kept the {old_mode} of {self.config.checkpoint.monitor} "
                f"as its best, but the metric now asks for the {self.monitor_mode}. {FRESH_REMEDY}"
            )
        if edits := identity.edits(self.path, checkpoint):
            warn(
                f"changed since step {checkpoint['global_step']}: {describe_differences(edits)}. "
                f"The run continues, and its best score is measured again. {FRESH_REMEDY}"
            )
        if newest == self.best:
            with self.best.open("rb") as source, replacing(self.last) as file:
                shutil.copyfileobj(source, file)
        limits, goal = checkpoint["config"]["trainer"], self.schedule.last_step
        old_goal = total_steps(
            limits["max_steps"], limits.get("max_epochs"), self.schedule.epoch_steps
        )
        step, ended_early = checkpoint["global_step"], checkpoint["finished"] and goal <= old_goal
        unvalidated = checkpoint.get("unvalidated")
        finished = (step >= goal or ended_early) and not unvalidated
        position = Position(
            step, finished, unvalidated=unvalidated, stream=checkpoint.get("stream")
        )
        if best := saved.get(self.best):  # after a kill, it may be from a later step than last.ckpt
            stale = bool(identity.settings(best) or identity.edits(self.path, best))
            scores = best_validation(self.path, best)
            return position._replace(best=best["best"], best_validation=scores, best_is_stale=stale)
        return position

    def _protect_earlier_files(self) -> None:
        """Before a start from step 0, moves old logs aside, or refuses to overwrite files."""
        saved = self.path / "config.yaml"
        if not is_run_folder(self.path):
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

    def _refuse_changes(self, identity: Identity, checkpoint: dict[str, Any], path: Path) -> None:
        """Raises if the checkpoint is of a different experiment."""
        if differences := describe_differences(identity.differences(self.path, checkpoint)):
            raise FolderTaken(
                f"{self.path} holds another experiment, which differs in {differences}. "
                f"Add --fresh to move it aside, or set a new run_dir. There, init_from={path} "
                "starts from these weights."
            )
