"""What is recorded of a step, and the folder through which the follower gets it."""

import contextlib
import os
import pickle
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..places import UNKNOWN, Place
from ..watching.setup import Setup
from .tensors import Flat

AHEAD = 3  # steps by which the reference may lead. That bounds the disk that is needed
POLL_SECONDS = 0.002
DatasetKey = tuple[Place, int]  # the line that first gave it to a loader, and a count there


class Loader(NamedTuple):
    dataset: DatasetKey
    place: Place
    by_library: bool  # such as the copy that accelerate or Lightning splits over the ranks
    length: int


@dataclass(eq=False)
class Pass:
    """One pass over a loader."""

    number: int
    dataset: DatasetKey
    loader: Place
    loop: Place
    is_training: bool | None = None  # None until a backward pass or an evaluation tells
    drawn: int = 0


class Batch(NamedTuple):
    source: Pass
    indices: Any  # None for a stream
    start: int  # in the step's file of batches
    size: int  # 0 if it cannot be joined with others


class Inputs(NamedTuple):
    """A sketch of what one of the network's first layers got."""

    shape: tuple[int, ...]
    total: float
    magnitude: float
    digest: int


class Read(NamedTuple):
    """The numbers that one line has read from tensors."""

    last: float
    total: float
    times: int
    made_at: Place
    is_from_evaluation: bool


class Number(NamedTuple):
    label: str
    value: float
    resolution: float  # of its last printed digit. Infinite for a whole number
    read: Read | None = None  # where that is known for certain


@dataclass
class Step:
    """All from the end of one optimizer step to the end of the next, or to the script's end."""

    number: int
    ranks: int = 1
    gpus: int = 1  # that this process uses
    is_end: bool = False
    loaders: list[Loader] = field(default_factory=list)
    batches: list[Batch] = field(default_factory=list)
    batch_file: str = ""
    data: Pass | None = None  # the pass that it trains on
    drawn: list[Any] = field(default_factory=list)  # that pass's latest indices
    inputs: list[list[Inputs]] = field(default_factory=list)  # for each forward pass
    called_at: Place = UNKNOWN
    earlier_inputs: dict[int, int] = field(default_factory=dict)  # the steps before it, by digest
    exchanged_at: Place | None = None  # a collective in the forward pass
    is_model_parallel: bool = False
    epsilon: float = 2**-23  # of the coarsest dtype that it computes in

    settings: list[dict[str, Any]] = field(default_factory=list)  # of each parameter group
    group_sizes: list[int] = field(default_factory=list)
    first_rates: list[float] = field(default_factory=list)
    ticks: int = 0  # how often its scheduler has stepped
    optimizer_at: Place = UNKNOWN
    scheduler_at: Place | None = None

    losses: list[float] = field(default_factory=list)  # for each backward pass
    scalars: dict[tuple[Place, int], float] = field(default_factory=dict)  # on the way there
    divisors: dict[tuple[Place, int], float] = field(default_factory=dict)  # constant ones
    buffers: dict[Place, float] = field(default_factory=dict)  # by the line that updates each
    backward_at: Place = UNKNOWN
    raw_squares: tuple[float, float] = (0, 0)  # of whole and of sharded gradients, after backward
    edited_at: Place | None = None  # the last change to a gradient since then
    is_reduced_by_hand: bool = False
    start: Flat | None = None  # the weights before an optimizer's first step
    gradients: Flat | None = None
    weights: Flat | None = None
    stepped_at: Place = UNKNOWN
    is_searched: bool = False  # the optimizer has computed further gradients, as LBFGS does

    reads: dict[tuple[Place, int], Read] = field(default_factory=dict)
    lines: dict[tuple[Place, str, int], list[Number]] = field(default_factory=dict)
    has_evaluated: bool = False
    saved_at: Place | None = None


def digest_of_inputs(step: Step) -> int:
    return hash(tuple(inputs.digest for one_pass in step.inputs for inputs in one_pass))


class Records:
    """The folder that the two runs share. A record is removed once it has been compared."""

    def __init__(self, setup: Setup) -> None:
        self.folder = Path(setup.folder).with_name("records")

    def write(self, rank: int, index: int, step: Step) -> None:
        while self._file(rank, index - AHEAD).exists() and not self.has("released"):
            time.sleep(POLL_SECONDS)
        if self.has("released"):  # the follower has ended
            if step.batch_file:
                os.remove(step.batch_file)
            return
        partial = self._file(rank, index).with_suffix(".partial")
        partial.write_bytes(pickle.dumps(step))
        partial.replace(self._file(rank, index))

    def read(self, rank: int, index: int) -> Step:
        file = self._file(rank, index)
        while not (file.exists() or self.has("ended")):
            time.sleep(POLL_SECONDS)
        return pickle.loads(file.read_bytes()) if file.exists() else Step(0, is_end=True)

    def remove(self, rank: int, index: int) -> None:
        self._file(rank, index).unlink(missing_ok=True)

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def note(self, name: str, text: str = "") -> bool:
        """Leaves a note for the other processes. Returns False if it was already there."""
        own = self.folder / f"{name}.{os.getpid()}"
        own.write_text(text)
        with contextlib.suppress(FileExistsError):
            os.link(own, self.folder / name)
            return True
        return False

    def text_of(self, name: str) -> str | None:
        return (self.folder / name).read_text() if self.has(name) else None

    def _file(self, rank: int, index: int) -> Path:
        return self.folder / f"step-{rank}-{index}"
