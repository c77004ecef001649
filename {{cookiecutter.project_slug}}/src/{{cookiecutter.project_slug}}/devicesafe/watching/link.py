"""A process's connection to the monitor."""

import _thread
import contextlib
import json
import os
import sys
import threading
import traceback
from multiprocessing.connection import Client, Connection
from typing import NamedTuple

from ..places import Place, user_lines
from ..simulator.cuda.accounts import Account
from .threads import helper_threads

MONITOR = "DEVICESAFE_MONITOR"  # the name of its threads, and of the variable with its address
GO_ON, STOPPED = b"", b"stopped"
MONITOR_HAS_GONE = (ConnectionError, EOFError, FileNotFoundError)


class Hello(NamedTuple):
    pid: int
    parent: int
    answers: bool  # on this second connection the monitor asks, and the process answers


class Status(NamedTuple):
    stack: list[Place]  # of the main thread, innermost first
    peaks: dict[int, int]
    threads: tuple[bool, ...] = ()  # for each that could issue a collective, whether it is busy


class Link:
    def __init__(self) -> None:
        self.monitor: list | None = None
        self.connections: list[Connection] = []
        self.reset()

    def reset(self) -> None:
        """Also after a fork, since the child is a process of its own."""
        connections, self.connections = self.connections, []
        for connection in connections:
            connection.close()
        self.lock = threading.RLock()
        self.unanswered = 0  # more than one if a signal's handler has raised during a wait
        self.rank: int | None = None
        self.ranks: tuple[int, ...] = ()  # all of its world
        self.accounts: list[tuple[int, Account]] = []

    def open(self) -> None:
        self.monitor = json.loads(os.environ[MONITOR])

    def close(self) -> None:
        self.monitor = None
        self.reset()

    def send(self, message: object, wait: bool = False) -> bool:
        """With `wait`, returns once the message has been judged, and says whether the run goes on.

        Only the monitor's own process can hear that it does not, since the others are ended.
        """
        if self.monitor is None or threading.current_thread().name == MONITOR:
            return True
        answer = GO_ON
        with self.lock, contextlib.suppress(*MONITOR_HAS_GONE):
            if not self.connections:
                self._connect(*self.monitor)
            self.connections[0].send((message, wait))
            self.unanswered += wait
            while self.unanswered:
                answer = self.connections[0].recv_bytes()
                self.unanswered -= 1
        return answer == GO_ON

    def status(self) -> Status:
        frames = sys._current_frames()
        main = frames.get(threading.main_thread().ident or 0)
        peaks: dict[int, int] = {}
        for gpu, account in self.accounts:
            peaks[gpu] = max(peaks.get(gpu, 0), account.highest)
        lines = user_lines(traceback.walk_stack(main) if main else ())
        return Status(lines, peaks, helper_threads(frames))

    def _connect(self, address: str, key: str, monitor_pid: int) -> None:
        for answers in (False, True) if monitor_pid != os.getpid() else (False,):
            connection = Client(address, authkey=key.encode())
            self.connections.append(connection)
            connection.send(Hello(os.getpid(), os.getppid(), answers))
            connection.recv_bytes()
            if answers:  # a bare thread, which the script cannot see and never waits for
                _thread.start_new_thread(self._answer, (connection,))

    def _answer(self, connection: Connection) -> None:
        with contextlib.suppress(OSError, EOFError):
            while True:
                connection.recv_bytes()
                flush_output()  # the monitor asks before it ends a process
                connection.send(self.status())
        if connection in self.connections:  # the monitor was killed, and nobody else would end us
            os._exit(1)


def flush_output() -> None:
    for output in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # it is closed or replaced
            output.flush()


link = Link()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=link.reset)
