"""Runs DataParallel's replicas one at a time, since they share the CPU's generator.

Concurrent draws would not be reproducible. A replica that waits at a barrier lets the next one run.
"""

import threading
from collections.abc import Callable

_wait = threading.Barrier.wait
_own = threading.local()


def start_in_turn(replica: threading.Thread, start: Callable[[threading.Thread], None]) -> None:
    """Starts the thread once its siblings have ended, or are waiting at a barrier."""
    turn, run = vars(_own).setdefault("children", threading.Lock()), replica.run

    def run_in_turn() -> None:
        _own.turn = turn
        try:
            run()
        finally:
            turn.release()

    vars(replica)["run"] = run_in_turn
    turn.acquire()
    start(replica)


def wait_out_of_turn(barrier: threading.Barrier, timeout: float | None = None) -> int:
    if (turn := getattr(_own, "turn", None)) is None:
        return _wait(barrier, timeout)
    turn.release()
    try:
        return _wait(barrier, timeout)
    finally:
        turn.acquire()
