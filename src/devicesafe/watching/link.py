"""A process's connection to the monitor."""

import _thread
import contextlib
import json
import os
import sys
import threading
import traceback
from multiprocessing.connection import Client, Connection
from typing import Any, NamedTuple

from ..places import Place, user_lines
from ..simulator.accounts import Account, Peak
from ..simulator.simulation import simulations
from .threads import helper_threads

MONITOR = "DEVICESAFE_MONITOR"  # names the monitor's threads, and the variable with its address
CONTINUE, STOPPED = b"", b"stopped"
NODE = "DEVICESAFE_NODE"
MONITOR_HAS_GONE = (ConnectionError, EOFError, FileNotFoundError)


class Hello(NamedTuple):
    """The first message on a connection."""

    pid: int
    parent: int
    answers: bool  # marks the second connection, on which the monitor asks for a Status


class Status(NamedTuple):
    """Where a process is, and its peak memory on each GPU."""

    stack: list[Place]  # the main thread's, innermost first
    peaks: dict[int, Peak]
    threads: tuple[bool, ...] = ()  # whether each helper thread is busy
    node: int = 0
    host_peak: int = 0  # the bytes of the large CPU tensors, under --shapes-only


class Refusal(NamedTuple):
    """The run cannot give its answer, for this reason. The monitor ends it."""

    reason: str


def node_number() -> int:
    return int(os.environ.get(NODE, 0))


class Link:
    def __init__(self) -> None:
        self.monitor: list | None = None
        self.connections: list[Connection] = []
        self.reset()

    def reset(self) -> None:
        """Forgets the connections and the rank.

        A forked child calls it too, and then reconnects.
        """
        connections, self.connections = self.connections, []
        for connection in connections:
            connection.close()
        self.lock = threading.RLock()
        self.unanswered = 0  # can exceed 1 if a signal handler raised during a wait
        self.has_reported = False
        self.rank: int | None = None
        self.ranks: tuple[int, ...] = ()  # all ranks of the default process group
        self.accounts: list[tuple[int, Account]] = []

    def open(self) -> None:
        self.monitor = json.loads(os.environ[MONITOR])

    def close(self) -> None:
        self.monitor = None
        self.reset()

    def send(self, message: object, wait: bool = False) -> bool:
        """Sends a message to the monitor, and returns whether the run continues.

        With `wait`, it blocks until the judges have handled the message. Only the monitor's own
        process can get False, since the monitor kills the others when it stops the run.
        """
        if self.monitor is None or threading.current_thread().name == MONITOR:
            return True
        answer = CONTINUE
        with self.lock, contextlib.suppress(*MONITOR_HAS_GONE):
            if not self.connections:
                self._connect(*self.monitor)
            self.connections[0].send((message, wait))
            self.has_reported = True
            self.unanswered += wait
            while self.unanswered:
                answer = self.connections[0].recv_bytes()
                self.unanswered -= 1
        return answer == CONTINUE

    def register(self) -> None:
        """Makes a forked child known to the monitor, so that it ends with the run."""
        if self.monitor is not None:
            try:
                self._connect(*self.monitor)
            except (OSError, EOFError):
                os._exit(1)

    def status(self) -> Status:
        frames = sys._current_frames()
        # A frame that refers to itself is a cycle, and would keep its callers' tensors alive.
        frames[threading.get_ident()] = sys._getframe(1)
        main = frames.get(threading.main_thread().ident or 0)
        by_size = sorted(self.accounts, key=lambda pair: pair[1].highest)
        peaks = {gpu: account.at_peak() for gpu, account in by_size}
        host_peak = max((simulation.host.highest for simulation in simulations), default=0)
        lines = user_lines(traceback.walk_stack(main) if main else ())
        return Status(lines, peaks, helper_threads(frames), node_number(), host_peak)

    def _connect(self, address: str, key: str, monitor_pid: int) -> None:
        for answers in (False, True) if monitor_pid != os.getpid() else (False,):
            connection: Any = Client(address, authkey=key.encode())
            self.connections.append(connection)
            connection.send(Hello(os.getpid(), os.getppid(), answers))
            connection.recv_bytes()
            if answers:  # a low-level thread, which `threading` neither lists nor joins
                _thread.start_new_thread(self._answer, (connection,))

    def _answer(self, connection: Connection) -> None:
        with contextlib.suppress(OSError, EOFError):
            while True:
                connection.recv_bytes()
                flush_output()  # the monitor asks for a status just before it kills a process
                connection.send(self.status())
        if connection in self.connections:  # the monitor has died, so exit and leave no orphan
            os._exit(1)


def flush_output() -> None:
    for output in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # it is closed or replaced
            output.flush()


link = Link()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=link.reset)
