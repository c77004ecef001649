"""Starts processes: by fork where that is safe, and otherwise as a new interpreter.

multiprocessing's spawn is not used, because it runs the caller's script again, and few scripts that
call `check` have an `if __name__ == "__main__"` guard.
"""

import contextlib
import multiprocessing
import os
import pickle
import platform
import signal
import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from ...errors import BadInput, CannotSimulate, unsupported

T = TypeVar("T")
_RUN_JOB = """
import pickle, sys
with open(sys.argv[1], "rb") as job:
    sys.path[:], sys.argv[:] = pickle.load(job)
    function = pickle.load(job)
function()
"""


class Interpreter:
    """Calls a function in a new Python. It has the methods of a multiprocessing.Process."""

    def __init__(self, function: Callable[[], object], job: Path) -> None:
        job.write_bytes(pickle.dumps((sys.path, sys.argv)) + pickle.dumps(function))
        command = [sys.executable, "-P", "-W", "ignore", "-c", _RUN_JOB, str(job)]
        self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        self.terminate, self.kill = self.process.terminate, self.process.kill

    @property
    def exitcode(self) -> int | None:
        return self.process.poll()

    def is_alive(self) -> bool:
        return self.exitcode is None

    def join(self, timeout: float | None = None) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout)


def fork(function: Callable[[], object]) -> Any:
    context: Any = multiprocessing.get_context("fork")
    process = context.Process(target=function)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # a thread warning
        process.start()
    return process


def has_fork() -> bool:
    """Windows has no fork. On macOS, system libraries that torch uses can crash a forked child."""
    if platform.system() == "Darwin":
        return False
    return hasattr(os, "fork") and "fork" in multiprocessing.get_all_start_methods()


def can_fork() -> bool:
    """Whether a forked child of this process could run a setting.

    A child would inherit a process group, and cannot use autograd or CUDA once the parent has
    started them. On a machine with a GPU, one backward pass on the CPU starts autograd's threads.
    """
    in_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    is_daemon = multiprocessing.current_process().daemon  # a daemon cannot have children
    if not has_fork() or in_group or is_daemon or torch.cuda._initialized:
        return False
    try:
        probe = fork(_try_backward)
    except (OSError, ValueError):
        return False
    probe.join(20)
    probe.kill()
    return probe.exitcode == 0


def _try_backward() -> None:
    try:
        with torch.enable_grad():
            torch.ones((), requires_grad=True).exp().backward()
    except RuntimeError:
        os._exit(1)


def in_new_interpreter(function: Callable[[], T], folder: Path) -> T:
    """Returns `function()`, computed in a fresh Python process, which is able to fork."""
    answer = folder / "answer"
    process = Interpreter(partial(_answer, function, answer), folder / "question")
    try:
        process.join()
    finally:
        process.terminate()
        process.join()
    if not answer.exists():
        unsupported(f"on this system: a new Python process ended with status {process.exitcode}")
    result = pickle.loads(answer.read_bytes())
    if isinstance(result, Exception):
        raise result
    return result


def _answer(function: Callable[[], object], file: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the caller gets it too, and sends SIGTERM
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # cleanup then kills the children
    try:
        result = function()
    except (BadInput, CannotSimulate) as error:
        result = error
    file.write_bytes(pickle.dumps(result))
    os._exit(0)  # unloading torch takes a second
