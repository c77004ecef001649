"""Installs handlers for the signals that ask a process to stop. It imports no torch."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

Handler = Callable[[int, FrameType | None], None]
# Windows has no SIGHUP.
STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGHUP", "SIGINT", "SIGTERM")]


def install_stop_handler(handler: Handler) -> dict[signal.Signals, Any]:
    """Sets `handler` for each stop signal, and returns the handlers that it replaced."""
    if threading.current_thread() is not threading.main_thread():
        return {}  # only the main thread can handle signals
    previous = {}
    for number in STOP_SIGNALS:
        under_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
        if not under_nohup:
            previous[number] = signal.signal(number, handler)
    return previous


@contextlib.contextmanager
def handling_stop_signals(handler: Handler) -> Iterator[None]:
    """Installs `handler` for the duration of the block."""
    previous = install_stop_handler(handler)
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)
