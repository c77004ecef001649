"""Starts one process per device where neither torchrun nor srun has.

Lightning's own launchers do not pass on a rank's exit status, and kill the others while they save.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..errors import Failure, Interrupted, Terminated
from .group import LostContact
from .layout import Layout, launched

T = TypeVar("T")
GRACE = 10  # seconds for the other ranks to end by themselves once one has failed


def launch(function: Callable[..., T], layout: Layout, *args: Any) -> T | None:
    """Calls `function(layout, *args)` on every rank. Only rank 0's caller gets the result."""
    if launched() or not layout.distributed:
        result = function(layout, *args)
        return result if layout.rank == 0 else None
    with tempfile.TemporaryDirectory() as folder:
        results = _spawn(function, layout, args, Path(folder, "store").as_uri())
    if failures := [result for result in results if isinstance(result, Failure)]:
        # Losing contact is an effect. Report the cause.
        raise max(failures, key=lambda error: (not isinstance(error, LostContact), error.status))
    return results[0]


def _spawn(function: Callable, layout: Layout, args: tuple, rendezvous: str) -> list[Any]:
    context = multiprocessing.get_context("spawn")
    threads = int(os.environ.get("OMP_NUM_THREADS", 0)) or torch.get_num_threads() // layout.devices
    ranks = {}
    for rank in range(layout.devices):
        env = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": layout.devices}
        receiver, sender = context.Pipe(duplex=False)
        call = (env | {"RENDEZVOUS": rendezvous}, threads, sender, function, layout, *args)
        ranks[receiver] = context.Process(target=_run_rank, args=call)
        ranks[receiver].start()
        sender.close()

    def forward(number: int, frame: Any) -> None:
        for process in ranks.values():
            if process.pid and process.is_alive():
                os.kill(process.pid, number)

    handlers = {
        number: signal.signal(number, forward) for number in (signal.SIGINT, signal.SIGTERM)
    }
    results: dict[Connection, Any] = {}
    while pending := [receiver for receiver in ranks if receiver not in results]:
        failed = any(isinstance(result, Failure) for result in results.values())
        if not (ready := wait(pending, GRACE if failed else None)):
            break
        for receiver in filter(ready.__contains__, pending):
            try:
                results[receiver] = receiver.recv()
            except EOFError:
                ranks[receiver].join()
                results[receiver] = _died(list(ranks).index(receiver), ranks[receiver].exitcode)
    for receiver, process in ranks.items():
        process.join(GRACE if receiver in results else 0)
        process.kill()
    for number, handler in handlers.items():
        signal.signal(number, handler)
    return [results.get(receiver) for receiver in ranks]


def _died(rank: int, status: int | None) -> Failure:
    kinds: dict[int | None, type[Failure]] = {
        -signal.SIGTERM: Terminated,
        -signal.SIGINT: Interrupted,
    }
    return kinds.get(status, Failure)(f"rank {rank} ended with status {status}.")


def _run_rank(env: dict, threads: int, sender: Connection, function: Callable, *args: Any) -> None:
    os.environ.update({name: str(value) for name, value in env.items()})
    torch.set_num_threads(max(threads, 1))
    multiprocessing.set_start_method(None, force=True)  # data workers start as they do elsewhere
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        result = function(*args)
    except Failure as error:
        result = error
    sys.stdout.flush()
    with contextlib.suppress(BrokenPipeError):  # the launcher was killed
        sender.send(result)
