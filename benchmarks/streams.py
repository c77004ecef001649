"""What it costs to resume a stream that has a `state_dict`, early in a run and late."""

import shutil
import tempfile
import time
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from .step import SETTINGS
from .timing import Row, python, ratio, seconds, take_turns

EARLY, LATE = 100, 10_000


class Counting:
    """Each sample takes over 0.1 ms, so reading again up to the late step would take over 8 s."""

    position = 0

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        while True:
            self.position += 1
            time.sleep(1e-4)
            yield torch.full((4,), self.position % 7 / 7), torch.ones(1)

    def state_dict(self) -> dict[str, int]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.position = state["position"]


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        for step in (EARLY, LATE):
            _train(f"{folder}/{step}", step)
        resumes = {str(step): partial(_resume, folder, step) for step in (EARLY, LATE)}
        times = take_turns(resumes, rounds=3)
    cost = ratio(times[str(LATE)], times[str(EARLY)])
    measure = f"Resuming a stream at step {LATE:,}, time"
    yield Row(measure, f"At step {EARLY}", f"{cost:.2f}x", "under 2x")


def _resume(folder: str, step: int) -> float:
    """The whole command, for one more step."""
    shutil.rmtree(f"{folder}/copy", ignore_errors=True)
    shutil.copytree(f"{folder}/{step}", f"{folder}/copy")
    return seconds(_train, f"{folder}/copy", step + 1)


def _train(folder: str, steps: int) -> None:
    stream = f"data.train={{_target_: {__name__}.Counting}}"
    own = [stream, "trainer.callbacks=null", f"trainer.max_steps={steps}", f"run_dir={folder}"]
    python("-m", "demo", "train", *SETTINGS, *own)
