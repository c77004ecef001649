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
from ..simulator.accounts import Account

MONITOR = "DEVICESAFE_MONITOR"  # the variable with the monitor's address, key and process id


class Hello(NamedTuple):
    pid: int
    answers: bool  # on this second connection the monitor asks, and the process answers


class Status(NamedTuple):
    stack: list[Place]  # of the main thread, innermost first
    peaks: dict[int, int]


class Link:
    def __init__(self) -> None:
        self.monitor: list | None = None
        self.connections: list[Connection] = []
        self.reset()

    def reset(self) -> None:
        """Also after a fork, since the child is a process of its own."""
        for connection in self.connections:
            connection.close()
        self.connections, self.lock = [], threading.RLock()
        self.rank: int | None = None
        self.ranks: tuple[int, ...] = ()  # all of its world
        self.accounts: list[tuple[int, Account]] = []

    def open(self) -> None:
        self.monitor = json.loads(os.environ[MONITOR])

    def close(self) -> None:
        self.monitor = None
        self.reset()

    def send(self, message: object, wait: bool = False) -> None:
        """With `wait`, returns once it has been judged, and never if the run ends over it."""
        with self.lock, contextlib.suppress(OSError, EOFError):  # the monitor has gone
            if self.monitor is None:
                return
            if not self.connections:
                self._connect(*self.monitor)
            self.connections[0].send((message, wait))
            if wait:
                self.connections[0].recv_bytes()

    def status(self) -> Status:
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        peaks: dict[int, int] = {}
        for gpu, account in self.accounts:
            peaks[gpu] = max(peaks.get(gpu, 0), account.highest)
        return Status(user_lines(traceback.walk_stack(frame) if frame else ()), peaks)

    def _connect(self, address: str, key: str, monitor_pid: int) -> None:
        for answers in (False, True) if monitor_pid != os.getpid() else (False,):
            connection = Client(address, authkey=key.encode())
            self.connections.append(connection)
            connection.send(Hello(os.getpid(), answers))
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
