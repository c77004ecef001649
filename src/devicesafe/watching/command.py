"""`devicesafe run`: starts a command on virtual GPUs, and watches it from outside."""

import contextlib
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import IO, Any

from ..errors import BadInput
from ..simulator.patches import load_patches
from ..simulator.rehearsal import environment
from .forked import Forked, can_stand_for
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


class Launch:
    """A command on virtual GPUs, which reports to a monitor.

    With `simulate`, a Python command runs in a fork of this process, which first calls that.
    """

    def __init__(
        self, command: list[str], monitor: Monitor, simulate: Callable[[], None] | None = None
    ) -> None:
        self.command, self.monitor, self.simulate = command, monitor, simulate
        self.process: Any = None

    @contextlib.contextmanager
    def running(self, output: IO | None = None) -> Iterator[None]:
        """Starts the command. After the block, its processes have ended and the report is done."""
        monitor, usage = self.monitor, self.monitor.report.usage
        with monitor.serving() as variables:
            env = os.environ | environment(usage.gpus, usage.limit) | variables
            env |= monitor.run.setup.variables()
            self.process = self._start(env, output)
            monitor.root = self.process.pid
            try:
                yield
            finally:
                if self.process.poll() is None:
                    monitor.end_processes()
                else:
                    monitor.root, monitor.failed = None, self.status != 0
        self.process.wait()

    @property
    def status(self) -> int:
        """The exit status, as a shell would report it."""
        status = self.process.wait()
        return status if status >= 0 else 128 - status

    def _start(self, env: dict[str, str], output: IO | None) -> Any:
        if self.simulate and can_stand_for(self.command, env):
            load_patches()
            return Forked(self.command, env, self.simulate, (output, output))
        try:  # without close_fds, `<(...)` stays open
            return subprocess.Popen(
                self.command, env=env, stdout=output, stderr=output, close_fds=False
            )
        except OSError as error:
            raise BadInput(f"cannot start {self.command[0]}: {error.strerror}") from None


def run_watched(launch: Launch, timeout: float | None) -> int:
    """Runs the command to its end, and returns its exit status."""
    with launch.running(), forwarding_signals(launch):
        try:
            launch.process.wait(timeout)
        except subprocess.TimeoutExpired as expired:
            launch.monitor.time_out(timeout or expired.timeout)
        return launch.status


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
def forwarding_signals(*launches: Launch) -> Iterator[None]:
    def forward(number: int, frame: object) -> None:
        if number != signal.SIGINT or not _is_in_foreground():  # Ctrl-C reaches it directly
            for launch in launches:
                launch.process.send_signal(number)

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
