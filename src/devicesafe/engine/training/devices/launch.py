"""Starts one process per device, unless torchrun or srun has already done so.

Lightning's own launchers do not pass on a rank's exit status, and kill the others while they save.
"""

import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import resource_tracker
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

import torch

from ....failures import Failure, HungUp, Interrupted, Terminated
from ...system.allocator import keep_freed_memory
from ...system.console import forgiving_output
from ...system.signals import STOP_SIGNALS, handling_stop_signals
from .group import LostContact
from .layout import Layout, launched

T = TypeVar("T")
Connection = Any  # the end of a pipe, whose class differs on Windows
GRACE_SECONDS = 10  # for the other ranks to end by themselves once one has failed
ERRORS_BY_SIGNAL = {kind.status - 128: kind for kind in (HungUp, Interrupted, Terminated)}


def launch(
    function: Callable[..., T],
    layout: Layout,
    *args: Any,
    nodes: Sequence[dict] = ({},),
    forks: bool = False,
) -> T | None:
    """Calls `function(layout, *args)` on every rank. Only rank 0's caller gets the result.

    A rehearsal gives each virtual node's environment in `nodes`, and may fork its ranks.
    """
    if launched() or not layout.distributed:
        result = function(layout, *args)
        return result if layout.rank == 0 else None
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # Not Path.as_uri(), which escapes spaces: torch unescapes them only on Windows.
        store = "file:///" + Path(folder, "store").as_posix().lstrip("/")
        envs = []
        for rank in range(layout.processes):
            node, local_rank = divmod(rank, layout.devices)
            world = {"WORLD_SIZE": layout.processes, "LOCAL_WORLD_SIZE": layout.devices}
            place = {"RANK": rank, "LOCAL_RANK": local_rank, "GROUP_RANK": node}
            envs.append(nodes[node] | world | place | {"RENDEZVOUS": store})
        results, _signals = _spawn(function, (layout, *args), envs, forks)
    if failures := [result for result in results if isinstance(result, Failure)]:
        # LostContact only follows from another rank's failure, so prefer that failure.
        raise max(failures, key=lambda error: (not isinstance(error, LostContact), error.status))
    return results[0]


def call_in_new_process(function: Callable[..., T], *args: Any) -> T:
    """Calls the function in a spawned process. A crash or a stop signal raises a `Failure`."""
    (result,), signals = _spawn(function, args, [{}])
    if isinstance(result, Failure) and (result.status > 128 or not signals):
        raise result
    if signals:
        raise ERRORS_BY_SIGNAL[signals[0]]("Stopped.")
    return result


def threads_of_a_rank(ranks: int) -> int:
    return int(os.environ.get("OMP_NUM_THREADS", 0)) or max(torch.get_num_threads() // ranks, 1)


def _spawn(
    function: Callable, args: tuple, envs: list[dict], forks: bool = False
) -> tuple[list[Any], list[int]]:
    """Runs one process for each environment. Returns their results, and the signals received."""
    context: Any = multiprocessing.get_context("fork" if forks else "spawn")
    threads = 1 if forks else threads_of_a_rank(len(envs))
    ranks: dict[Connection, BaseProcess] = {}
    received: list[int] = []
    start_method = multiprocessing.get_start_method(allow_none=True)

    def forward(number: int, frame: object = None) -> None:
        received.append(number)
        if sys.platform == "win32":
            return  # Ctrl-C has reached the whole console, and os.kill would end them unsaved
        for process in ranks.values():
            if process.pid and process.is_alive():
                os.kill(process.pid, number)

    with handling_stop_signals(forward):
        with _blocking_sigint(), _sharing_memory() if forks else contextlib.nullcontext():
            for env in envs:
                receiver, sender = context.Pipe(duplex=False)
                call = (env, threads, start_method, sender, function, *args)
                ranks[receiver] = context.Process(target=_run_rank, args=call)
                ranks[receiver].start()
                sender.close()
        if received:  # the ranks that started after the signal have missed it
            forward(received[0])
        return _collect(ranks), received


def _collect(ranks: dict[Connection, BaseProcess]) -> list[Any]:
    """Waits for every rank's result and exit. Once one has failed, the rest get GRACE_SECONDS."""
    results: dict[Connection, Any] = {}

    def timeout() -> int | None:
        has_failed = any(isinstance(result, Failure) for result in results.values())
        return GRACE_SECONDS if has_failed else None

    while pending := [receiver for receiver in ranks if receiver not in results]:
        try:
            ready = wait(pending, timeout())
        except InterruptedError:  # by Ctrl-C, on Windows. The ranks are saving
            continue
        if not ready:
            break
        for receiver in filter(ready.__contains__, pending):
            try:
                results[receiver] = receiver.recv()
            except EOFError:
                ranks[receiver].join()
                results[receiver] = _exit_error(
                    list(ranks).index(receiver), ranks[receiver].exitcode
                )
    for receiver, process in ranks.items():
        process.join(timeout() if receiver in results else 0)  # a logger may still be uploading
        process.kill()
    return [results.get(receiver) for receiver in ranks]


def _exit_error(rank: int, status: int | None) -> Failure:
    return ERRORS_BY_SIGNAL.get(-(status or 0), Failure)(f"rank {rank} ended with status {status}.")


@contextlib.contextmanager
def _sharing_memory() -> Iterator[None]:
    """Keeps a fork's garbage collector from writing to, and so copying, this process's pages."""
    was_frozen = gc.get_freeze_count()
    gc.freeze()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about threads
        yield
    if not was_frozen:
        gc.unfreeze()


@contextlib.contextmanager
def _blocking_sigint() -> Iterator[None]:
    """Blocks SIGINT. New processes inherit that, so Ctrl-C cannot interrupt their imports."""
    if sys.platform == "win32":  # which has no signal mask
        yield
        return
    resource_tracker.ensure_running()  # starting it later would lift the block
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _run_rank(
    env: dict,
    threads: int,
    start_method: str | None,
    sender: Connection,
    function: Callable,
    *args: Any,
) -> None:
    """Runs in the new process: calls the function, and sends back its result or `Failure`."""
    for number in STOP_SIGNALS:  # a fork has the launcher's handlers
        if number == signal.SIGINT or callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    os.environ.update({name: str(value) for name, value in env.items()})
    tempfile.tempdir = None  # a virtual node has its own
    torch.set_num_threads(threads)
    keep_freed_memory()
    multiprocessing.set_start_method(start_method, force=True)  # the launcher's, for data workers
    with forgiving_output():
        try:
            result = function(*args)
        except Failure as error:
            result = error
    with contextlib.suppress(BrokenPipeError):  # the launcher was killed
        sender.send(result)
