"""`devicesafe run`: starts a command on virtual GPUs, and watches it from outside."""

import contextlib
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from importlib.util import find_spec

from ..errors import BadInput
from ..simulator.rehearsal import environment
from .monitor import Monitor

FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


def command_line(words: list[str]) -> list[str]:
    """Turns a script, `-m MODULE`, `python`, `torchrun` or another launcher into a command."""
    if words in ([], ["-m"]):
        raise BadInput("name a script, a module after -m, or a command such as torchrun")
    first, *rest = words
    if first == "-m":
        if not _is_module(rest[0]):
            raise BadInput(f"cannot find a module named {rest[0]} to run")
        return [sys.executable, *words]
    if first == "torchrun":
        return [sys.executable, "-m", "torch.distributed.run", *rest]
    if os.path.basename(first).startswith("python") and not first.endswith(".py"):
        for option in itertools.takewhile(lambda word: re.fullmatch("-[A-Za-z]+", word), rest):
            if re.match("-[^WXcm]*[IES]", option):
                raise BadInput(f"python {option} would start without virtual GPUs")
        if first in ("python", "python3"):  # use this interpreter, which has torch and this package
            return [sys.executable, *rest]
    elif os.path.isfile(first):
        if os.access(first, os.X_OK) and not first.endswith((".py", ".sh")):
            return [os.path.abspath(first), *rest]
        return ["bash", *words] if first.endswith(".sh") else [sys.executable, *words]
    folders = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    if program := shutil.which(first, path=folders):
        return [program, *rest]
    raise BadInput(f"no such file: {first}")


def run_watched(
    command: list[str], monitor: Monitor, gpus: int, memory: int | None, timeout: float | None
) -> int:
    """Runs the command, and returns its exit status as a shell would report it."""
    with monitor.serving() as variables:
        env = os.environ | environment(gpus, memory) | variables
        try:
            process = subprocess.Popen(command, env=env, close_fds=False)  # keeps `<(...)` open
        except OSError as error:
            raise BadInput(f"cannot start {command[0]}: {error.strerror}") from None
        monitor.root = process.pid
        with _forwarding_signals(process):
            try:
                process.wait(timeout)
            except subprocess.TimeoutExpired as expired:
                monitor.time_out(timeout or expired.timeout)
            status = process.wait()
        monitor.root, monitor.failed = None, status != 0
    return status if status >= 0 else 128 - status


def _is_module(name: str) -> bool:
    """Whether `python -m` would find it. Nothing is imported, so no user code runs here."""
    first, *others = name.split(".")
    if not all(name.split(".")):
        return False
    spec = PathFinder.find_spec(first, [os.getcwd()]) or find_spec(first)
    for part in others:
        folders = list(spec.submodule_search_locations or ()) if spec else []
        spec = PathFinder.find_spec(part, folders)
    if spec and spec.submodule_search_locations is not None:
        spec = PathFinder.find_spec("__main__", list(spec.submodule_search_locations))
    return spec is not None


@contextlib.contextmanager
def _forwarding_signals(process: subprocess.Popen) -> Iterator[None]:
    def forward(number: int, frame: object) -> None:
        if number != signal.SIGINT or not _is_in_foreground():  # Ctrl-C reaches it directly
            process.send_signal(number)

    numbers = [getattr(signal, name) for name in FORWARDED if hasattr(signal, name)]
    before = {number: signal.signal(number, forward) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _is_in_foreground() -> bool:
    if sys.platform == "win32":
        return True
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
