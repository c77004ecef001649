"""The first run's side: it writes the records, and under --resume picks the moment of the kill."""

import contextlib
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..places import user_line
from ..simulator.simulation import temporarily
from ..watching.hooks import around
from ..watching.link import link
from ..watching.setup import Setup
from .recorder import Recorder, Watched
from .records import POLL_SECONDS, Records, Step, digest_of_inputs
from .tensors import flatten

REMEMBERED = 4096  # steps before the checkpoint, whose samples a resumed run might replay
WAIT_SECONDS = 30  # for the other ranks. They have just averaged their gradients, so they are near


class Checkpoints:
    """Notices a save that follows a module's `state_dict`, in either run."""

    def __init__(self, recorder: Recorder, on_save: Callable[[bool], None] | None = None) -> None:
        self.recorder, self.notify = recorder, on_save
        self.is_saving = False
        self.asked: dict[str, int] = {}  # the latest step in which each kind of state was taken

    @around("torch.nn:Module.state_dict", "torch.nn:Module.__getstate__")
    def of_module(self, original: Callable, /, *args: Any, **kwargs: Any) -> Any:
        self.asked["module"] = self.recorder.step.number
        return original(*args, **kwargs)

    @around("torch.optim:Optimizer.state_dict")
    def of_optimizer(self, original: Callable, /, *args: Any, **kwargs: Any) -> Any:
        self.asked["optimizer"] = self.recorder.step.number
        return original(*args, **kwargs)

    @around("torch:save", "safetensors.torch:save_file", "pickle:dump", "numpy:savez")
    def save(self, original: Callable, /, *args: Any, **kwargs: Any) -> Any:
        # Pickling a tensor, as for a collective, calls torch.save, which calls pickle.dump.
        is_pickled = self.is_saving or kwargs.get("_use_new_zipfile_serialization") is False
        with temporarily(self, "is_saving", True):
            result, step = original(*args, **kwargs), self.recorder.step
        if self.asked.get("module") == step.number and not is_pickled:
            step.saved_at = step.saved_at or user_line()
            if self.notify:
                self.notify(self.asked.get("optimizer") == step.number)
        return result


class Reference:
    def __init__(self, setup: Setup, recorder: Recorder) -> None:
        self.setup, self.recorder, self.records = setup, recorder, Records(setup)
        self.index: int | None = None if setup.resumes else 0  # of the next record
        self.is_writer: bool | None = None
        self.earlier_inputs: dict[int, int] = {}

    def note_save(self, has_optimizer: bool) -> None:
        """A file of weights alone may be the best model, so it is a checkpoint only if none is."""
        number = self.recorder.step.number
        if self.index is None and number > 1:
            is_checkpoint = has_optimizer or self.setup.is_second_try
            self.records.note("checkpoint" if is_checkpoint else "weights", str(number))

    def before_forward(self) -> None:
        pass

    def before_update(self, step: Step, optimizer: Watched) -> None:
        if self.index is None:
            if int(self.records.text_of("checkpoint") or step.number + 1) > step.number:
                if len(self.earlier_inputs) < REMEMBERED and step.inputs:
                    self.earlier_inputs.setdefault(digest_of_inputs(step), step.number)
                return
            self._hand_over_files(step)
            self.index, step.earlier_inputs = 0, self.earlier_inputs
            for each in self.recorder.optimizers.values():
                each.is_new = True
        if optimizer.is_new:
            step.start = flatten(optimizer.weights, optimizer.parts)

    def after_update(self, step: Step, optimizer: Watched) -> None:
        self.at_end(step)

    def at_end(self, step: Step) -> None:
        rank = link.rank or 0
        if self.is_writer is None:  # of several scripts in a row, the first that trains counts
            self.is_writer = self.records.note(f"writer-{rank}")
        if self.is_writer and self.index is not None:
            self.records.write(rank, self.index, step)
            self.index += 1
        elif step.batch_file:
            os.remove(step.batch_file)

    def _hand_over_files(self, step: Step) -> None:
        """Gives the second run the files as a kill would leave them now. This run then goes on."""
        self.records.note(f"waiting-{link.rank or 0}")
        if link.rank:
            self._wait(lambda: self.records.has("killed"), float("inf"))
            return
        self._wait(
            lambda: all(self.records.has(f"waiting-{n}") for n in range(step.ranks)), WAIT_SECONDS
        )
        own = Path(self.setup.folder)
        for name in ("files", "removed"):
            with contextlib.suppress(FileNotFoundError):
                shutil.copytree(
                    own / name, own.with_name("second") / name, True, dirs_exist_ok=True
                )
        self.records.note("killed", str(step.number - 1))

    def _wait(self, is_ready: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not is_ready() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
