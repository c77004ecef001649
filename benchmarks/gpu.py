"""`train` on one GPU, against a loop that shares no code with it."""

import statistics
from collections.abc import Iterator
from functools import partial

import torch

from . import throughput
from .timing import Row, ratio, take_turns
from .training import PLAIN

STEPS = 300  # a step takes milliseconds here


def run() -> Iterator[Row]:
    if not torch.cuda.is_available():
        yield Row("Default training on a GPU", PLAIN, "skipped, for lack of a GPU")
        return
    ours = partial(throughput.of_train, "cuda", steps=STEPS)
    plain = partial(throughput.of_plain_loop, "cuda", "plain", steps=STEPS)
    speeds = take_turns({"ours": ours, "plain": plain}, rounds=3)
    medians = " against ".join(f"{statistics.median(each):.0f}" for each in speeds.values())
    result = f"{ratio(speeds['ours'], speeds['plain']):.2f}x: {medians}"
    yield Row(f"Default training on {torch.cuda.get_device_name()}, samples/s", PLAIN, result)
