import contextlib
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import psutil


class Row(NamedTuple):
    measure: str
    against: str
    result: str
    target: str = ""


def take_turns(contenders: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, list[Any]]:
    """In alternating order, so that a machine's drift hits all alike.

    The environment variable BENCH_ROUNDS replaces `rounds`, for a quicker or a steadier run.
    """
    results: dict[str, list[Any]] = {name: [] for name in contenders}
    for turn in range(int(os.environ.get("BENCH_ROUNDS", rounds))):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            results[name].append(contenders[name]())
    return results


def ratio(above: list[float], below: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(above, below, strict=True))


def python(*arguments: str, status: int = 0, **options: Any) -> str:
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    if done.returncode != status:
        raise RuntimeError(f"{arguments} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def peak_bytes(*arguments: str, **options: Any) -> int:
    """The peak resident memory of a Python command.

    A child's peak is at least its parent's, so a small process starts it.
    """
    starter = (
        "import resource, subprocess, sys\n"
        "subprocess.run([sys.executable, *sys.argv[1:]], check=True)\n"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    peak = int(python("-c", starter, *arguments, **options).split()[-1])
    return peak if sys.platform == "darwin" else 1024 * peak


def seconds(function: Callable[..., Any], *args: Any, **kwargs: Any) -> float:
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start


@contextlib.contextmanager
def watching_the_peak(measure: Callable[[], int]) -> Iterator[Callable[[], int]]:
    """Samples a quantity during the block. Yields a function that gives its highest value."""
    samples, done = [0], threading.Event()

    def sample() -> None:
        while not done.wait(0.25):
            with contextlib.suppress(OSError, psutil.Error):  # a file or a process has just gone
                samples.append(measure())

    (thread := threading.Thread(target=sample)).start()
    try:
        yield lambda: max(samples)
    finally:
        done.set()
        thread.join()


def time_and_ram(*arguments: str, **options: Any) -> tuple[float, int]:
    """Of a Python command with all its processes. A page that they share counts once (PSS)."""

    def in_use() -> int:
        return sum(child.memory_full_info().pss for child in psutil.Process().children(True))

    with watching_the_peak(in_use) as peak:
        return seconds(python, *arguments, **options), peak()
