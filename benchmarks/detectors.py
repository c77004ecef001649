"""What the detectors add to a run on virtual GPUs."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from .timing import Row, python, ratio, take_turns

LOOP = str(Path(__file__).with_name("watched_loop.py"))
TORCHRUN = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", LOOP]
WATCHED = ["-m", "devicesafe", "run", "--gpus=2", "torchrun"]
UNWATCHED = [
    "-c",
    "from devicesafe import rehearsal\n"
    "from torch.distributed.run import main\n"
    "with rehearsal(2): main()",
]


def run() -> Iterator[Row]:
    for model, name, steps in (
        ("transformer", "a small transformer", 150),
        ("mlp", "a tiny MLP", 1000),
    ):
        arguments = [*TORCHRUN, model, str(steps)]
        contenders = {
            "watched": partial(_times, *WATCHED, *arguments),
            "unwatched": partial(_times, *UNWATCHED, *arguments),
        }
        watched, unwatched = (
            zip(*times, strict=True) for times in take_turns(contenders, 3).values()
        )
        costs = (ratio(list(a), list(b)) for a, b in zip(watched, unwatched, strict=True))
        measure = f"`devicesafe run`, {steps} steps of {name} on two ranks: in all; the loop alone"
        result = "; ".join(f"{cost:.2f}x" for cost in costs)
        yield Row(measure, "Virtual GPUs without detectors", result, "1.3x")


def _times(*arguments: str) -> tuple[float, float]:
    start = time.perf_counter()
    loop = float(python(*arguments))
    return time.perf_counter() - start, loop
