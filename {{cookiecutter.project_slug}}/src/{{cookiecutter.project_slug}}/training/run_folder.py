"""Claims a run folder, and finds where its run stands."""

import contextlib
import shutil
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from filelock import FileLock, Timeout

from ..config import Config
from ..config.loading import flatten
from ..errors import InputError
from .atomic import replacing
from .checkpoints import read_checkpoint

# These decide the result. Any other key may change when a run continues.
EXPERIMENT_KEYS = (
    "seed",
    "init_from",
    "batch_size",
    "drop_last",
    "data",
    "model",
    "loss",
    "optimizer",
    "scheduler",
    "metrics",
    "trainer.precision",
    "trainer.gradient_clip_val",
    "checkpoint.monitor",
    "checkpoint.mode",
    "training samples",
)
HEADER = b"# The resolved config of this run.\n"


class Position(NamedTuple):
    step: int
    finished: bool


class RunFolder:
    def __init__(self, config: Config, samples: int) -> None:
        self.config, self.samples = config, samples
        self.path = Path(config.run_dir).expanduser()
        self.last = self.path / "checkpoints" / "last.ckpt"
        self.best = self.path / "checkpoints" / "best.ckpt"
        self.summary = self.path / "summary.json"

    @contextlib.contextmanager
    def claim(self) -> Iterator[Position]:
        """The lock is the operating system's, so it ends with the process that holds it."""
        lock = FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=2)
        except Timeout:
            raise InputError(f"{self.path} is in use by a live run: set another run_dir.") from None
        except OSError as error:
            raise InputError(f"cannot use run_dir={self.path}: {error.strerror}.") from None
        try:
            position = self._position()
            if not position.finished:
                self.summary.unlink(missing_ok=True)  # it would describe a shorter run
                with replacing(self.path / "config.yaml") as file:
                    file.write(HEADER)
                    yaml.safe_dump(asdict(self.config), file, encoding="utf-8", sort_keys=False)
            yield position
        finally:
            lock.release()

    def _position(self) -> Position:
        checkpoint = None
        for path in (self.best, self.last):  # both are read, so neither is replaced unseen
            if path.exists():
                checkpoint, newest = read_checkpoint(path), path
        if checkpoint is None:
            self._refuse_foreign_files()
            return Position(0, finished=False)
        self._refuse_changes(checkpoint, newest)
        if newest == self.best:
            with self.best.open("rb") as source, replacing(self.last) as file:
                shutil.copyfileobj(source, file)
        step, goal = checkpoint["global_step"], self.config.trainer.max_steps
        ended_early = (
            checkpoint["finished"] and goal <= checkpoint["config"]["trainer"]["max_steps"]
        )
        return Position(step, finished=step >= goal or ended_early)

    def _refuse_foreign_files(self) -> None:
        saved = self.path / "config.yaml"
        if not (saved.is_file() and saved.read_bytes().startswith(HEADER)):
            for path in (saved, self.path / "metrics.csv", self.summary):
                if path.exists():
                    raise InputError(f"your file {path} would be overwritten: set another run_dir.")

    def _refuse_changes(self, checkpoint: dict[str, Any], path: Path) -> None:
        old = dict(flatten(checkpoint["config"])) | {"training samples": checkpoint["samples"]}
        new = dict(flatten(asdict(self.config))) | {"training samples": self.samples}
        changes = [
            f"{key} ({old.get(key)} -> {new.get(key)})"
            for key in old | new
            if old.get(key) != new.get(key)
            and not (key.endswith(".root") and Path(str(old.get(key))) == Path(str(new.get(key))))
            and (key in EXPERIMENT_KEYS or key.partition(".")[0] in EXPERIMENT_KEYS)
        ]
        if changes:
            raise InputError(
                f"{self.path} holds another experiment, which differs in {', '.join(changes)}. "
                f"Set a new run_dir, and add init_from={path} to start from these weights."
            )
