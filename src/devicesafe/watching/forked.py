"""Runs a Python command in a fork of this process, which spares it importing torch again."""

import ast
import atexit
import builtins
import contextlib
import gc
import io
import os
import runpy
import signal
import stat
import subprocess
import sys
import tempfile
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import IO, Any, NamedTuple, NoReturn

import torch

from ..forking import has_fork
from ..simulator.collectives.distributed import let_gloo_finish
from ..simulator.events import stream
from ..simulator.simulation import simulations
from .link import flush_output


class ProcessStarts(NamedTuple):
    """This process has been forked, with its probes, to stand for a new interpreter."""


def can_stand_for(command: Sequence[str], env: Mapping[str, str]) -> bool:
    """Forks share the seed of `hash`, which would hide a bug in the order of a set of strings.

    So rank 1 of a script that has sets is a new interpreter. With PYTHONHASHSEED=random, all are.
    """
    words = [word for word in command[1:3] if word != "-u"]
    is_python = (
        command[0] == sys.executable and words and (words[0] == "-m" or os.path.isfile(words[0]))
    )
    if not (is_python and has_fork()) or env.get("PYTHONHASHSEED") == "random":
        return False
    return not (env.get("RANK") == "1" and words[0] != "-m" and _may_iterate_over_a_set(words[0]))


def _may_iterate_over_a_set(script: str) -> bool:
    try:
        with open(script, "rb") as file:
            nodes = list(ast.walk(ast.parse(file.read())))
    except (SyntaxError, ValueError):
        return False
    tested = {each for node in nodes if isinstance(node, ast.Compare) for each in node.comparators}
    for node in nodes:
        match node:
            case ast.Set() | ast.SetComp() if node not in tested:
                return True
            case ast.Call(ast.Name("set" | "frozenset" | "hash")):
                return True
            case ast.BinOp(ast.Call(ast.Attribute(attr="keys"))):
                return True
    return False


class Forked:
    """Has the methods of a subprocess.Popen that launchers use."""

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        prepare: Callable[[], object] = lambda: None,
        outputs: tuple[IO | None, IO | None] = (None, None),
    ) -> None:
        self.args, self.returncode = command, None
        flush_output()
        gc.freeze()  # or the child's garbage collector would write to, and so copy, every page
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of threads
            self.pid = os.fork()
        if self.pid == 0:
            status = 1
            try:
                _start_afresh(dict(env), outputs)
                prepare()
                status = _run_python(list(command))
            except BaseException as error:
                sys.excepthook(type(error), error, error.__traceback__)
            finally:
                _exit(status)
        gc.unfreeze()

    returncode: int | None

    def poll(self) -> int | None:
        return self._reap(os.WNOHANG)

    def wait(self, timeout: float | None = None) -> int:
        start = time.monotonic()
        while (status := self._reap(0 if timeout is None else os.WNOHANG)) is None:
            if timeout is not None and time.monotonic() - start > timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.005)
        return status

    def send_signal(self, number: int) -> None:
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def _reap(self, options: int) -> int | None:
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, options)
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode


def _start_afresh(env: dict[str, str], outputs: tuple[IO | None, IO | None]) -> None:
    """Drops what a new interpreter would not have inherited."""
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    for descriptor, output in zip((1, 2), outputs, strict=True):
        if output:
            os.dup2(output.fileno(), descriptor)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            is_interrupt = number == signal.SIGINT
            signal.signal(number, signal.default_int_handler if is_interrupt else signal.SIG_DFL)
    _drop_sockets()
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False  # such as those that remove the parent's temporary folders

    if threads := env.get("OMP_NUM_THREADS", "").partition(",")[0]:
        torch.set_num_threads(int(threads))
    seed = torch.default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    for simulation in simulations:
        simulation.fixed_visible = None
        for generator in simulation.generators:
            generator.manual_seed(seed)
    stream.emit(ProcessStarts())


def _drop_sockets() -> None:
    """Puts /dev/null in their place, since objects of the parent's still know their numbers."""
    with open(os.devnull, "rb") as nothing:
        for descriptor in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                if descriptor > 2 and stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)


def _run_python(command: list[str]) -> int:
    """Does what the interpreter would with this command line, and returns its exit status."""
    sys.orig_argv, words = command, command[1:]
    if words[0] == "-u":
        words = words[1:]
        sys.stdout = sys.__stdout__ = _unbuffered(sys.stdout)  # type: ignore[misc]
        sys.stderr = sys.__stderr__ = _unbuffered(sys.stderr)  # type: ignore[misc]
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    if not sys.flags.safe_path:
        sys.path[0] = (
            os.getcwd() if words[0] == "-m" else os.path.dirname(os.path.realpath(words[0]))
        )
    try:
        if words[0] == "-m":
            sys.argv = ["-m", *words[2:]]
            runpy._run_module_as_main(words[1])  # type: ignore[attr-defined]
        else:
            sys.argv, main.__file__ = words, os.path.abspath(words[0])
            main.__loader__ = loader = SourceFileLoader("__main__", main.__file__)
            exec(loader.source_to_code(loader.get_data(loader.path), loader.path), vars(main))
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException as error:
        error = error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)
        sys.audit("sys.excepthook", sys.excepthook, type(error), error, error.__traceback__)
        sys.excepthook(type(error), error, error.__traceback__)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _unbuffered(output: Any) -> io.TextIOWrapper:
    raw = io.FileIO(output.fileno(), "w", closefd=False)
    return io.TextIOWrapper(raw, output.encoding, output.errors, write_through=True)


def _exit(status: int) -> NoReturn:
    """Ends as the interpreter does, but does not unload torch, which takes a second."""
    try:
        threading._shutdown()  # type: ignore[attr-defined]
        atexit.unregister(let_gloo_finish)
        atexit._run_exitfuncs()
        flush_output()
        files = [each for each in gc.get_objects() if issubclass(type(each), io.IOBase)]
        for file in sorted(files, key=_closing_order):  # those that the script has left open
            with contextlib.suppress(Exception):
                file.close()
    finally:
        os._exit(status & 0xFF)


def _closing_order(file: io.IOBase) -> tuple[bool, ...]:
    """Text comes before a compressor such as gzip, that before a buffer, and that before a file."""
    is_text, is_raw = isinstance(file, io.TextIOBase), isinstance(file, io.RawIOBase)
    return not is_text, is_raw, type(file).__module__ == "_io"
