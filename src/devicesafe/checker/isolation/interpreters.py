"""Starts processes: by fork where that is safe, and otherwise as a new interpreter.

multiprocessing's spawn is not used, because it runs the caller's script again, and few scripts that
call `check` have an `if __name__ == "__main__"` guard.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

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
