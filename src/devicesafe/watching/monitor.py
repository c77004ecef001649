"""The server that every process of a run reports to."""

import contextlib
import json
import os
import re
import secrets
import sys
import tempfile
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

from ..errors import BadInput
from ..findings import Finding
from ..places import UNKNOWN, Place
from ..simulator.accounts import Peak
from .link import CONTINUE, MONITOR, STOPPED, Hello, Refusal, Status
from .processes import kill_process_trees
from .ranks import RankJudge
from .report import KINDS, RunReport, error
from .run import TICK_SECONDS, Judge, Process, Run, RunEnded, Tick
from .setup import Setup

IGNORE_COMMENT = re.compile(r"#\s*devicesafe:\s*ignore\[([^\]]*)\]")


class Monitor:
    def __init__(self, judges: Iterable[type[Judge]], ignore: Collection[str] = ()) -> None:
        if unknown := set(ignore) - KINDS:
            raise BadInput(
                f"unknown kind of finding: {min(unknown)}. The kinds are {', '.join(sorted(KINDS))}"
            )
        self.ignore = ignore
        self.run = Run()
        self.judges = [RankJudge(self.run), *(make(self.run) for make in judges)]
        # The launched process, ended with the run even if it never reports.
        self.root: int | None = None
        self.failed = False  # set by the code that started the run
        self.lock = threading.RLock()  # the judges handle one message at a time
        self.readers: list[threading.Thread] = []

    def expect(self, gpus: int, memory: int | None, setup: Setup) -> None:
        """Tells the judges and the report what the run is given."""
        self.report.usage.gpus, self.report.usage.limit = gpus, memory
        self.run.setup, self.report.shapes_only = setup, setup.shapes_only

    @property
    def report(self) -> RunReport:
        return self.run.report

    @contextlib.contextmanager
    def serving(self) -> Iterator[dict[str, str]]:
        """Accepts connections during the block, after which the report is complete.

        Yields the environment variables through which a process finds the monitor.
        """
        key = secrets.token_hex()
        with (
            _address() as address,
            Listener(address, authkey=key.encode(), backlog=512) as listener,
            self.run.stream.listening(self, *self.judges),
        ):
            done = threading.Event()
            threads = [_start(self._accept, listener), _start(self._tick, done)]
            try:
                yield {MONITOR: json.dumps([listener.address, key, os.getpid()])}
            finally:
                with Client(listener.address, authkey=key.encode()) as last:
                    last.send(None)
                done.set()
                for thread in threads:
                    thread.join()
                self._conclude()

    def time_out(self, seconds: float) -> None:
        """Reports a timeout with the line that each rank is at, and ends the run."""
        with self.lock:
            live = [process for process in self.run.processes if not process.ended]
            ranks = sorted((p for p in live if p.rank >= 0), key=lambda process: process.rank)
            places = {process: process.ask().stack[0] for process in ranks or live}
            lines = [
                f"{f'rank {p.rank}' if ranks else f'process {p.pid}'} is at {place}: {place.source}"
                for p, place in places.items()
            ]
            # Blame a rank that is not in a collective: the others usually wait for it.
            busy = [place for process, place in places.items() if not process.is_waiting]
            place = (*busy, *places.values(), UNKNOWN)[0]
            message = "\n".join([f"The run had not finished after {seconds:g} s.", *lines])
            fix = "Fix what it waits for, or raise the timeout if the run is just slow."
            self.run.stop(error("timeout", place, message, fix))
            self.end_processes()

    def end_processes(self) -> None:
        with self.lock:
            live = [p for p in self.run.processes if not p.ended and p.pid != os.getpid()]
            for process in live:
                self.on_status(process.ask(), process)
            root, self.root = self.root, None
            pids = [process.pid for process in live]
            kill_process_trees([root, *pids] if root else pids)
            for process in live:
                process.ended = True

    def on_finding(self, event: Finding, sender: Process) -> None:
        self.run.add(event)

    def on_status(self, event: Status, sender: Process) -> None:
        """Updates the peak memory of each GPU, summed over the processes that share it."""
        sender.status = event
        together = [p for p in self.run.processes if p is sender or not p.ended]
        on_node = [
            process.status.peaks for process in together if process.status.node == event.node
        ]
        for gpu in event.peaks:
            peak = sum((peaks[gpu] for peaks in on_node if gpu in peaks), Peak())
            self.report.usage.add_peak(event.node, gpu, peak)
        if event.host_peak and (sender.rank >= 0 or event.peaks):
            host, rank = self.report.usage.host, max(sender.rank, 0)
            host[rank] = max(host.get(rank, 0), event.host_peak)
        self.report.memory = self.report.usage.totals()

    def on_refusal(self, event: Refusal, sender: Process) -> None:
        self.report.not_simulated, self.run.stopped = event.reason, True

    def _accept(self, listener: Listener) -> None:
        while True:
            with contextlib.suppress(OSError, EOFError, AuthenticationError):  # the client died
                connection: Any = listener.accept()  # on Windows, a PipeConnection
                if (hello := connection.recv()) is None:
                    return
                self._register(hello, connection)
                connection.send_bytes(CONTINUE)

    def _tick(self, done: threading.Event) -> None:
        while not done.wait(TICK_SECONDS):
            self._judge(Tick(), None)

    def _register(self, hello: Hello, connection: Connection) -> None:
        with self.lock:
            if hello.answers:
                process = next(p for p in reversed(self.run.processes) if p.pid == hello.pid)
                process.status_connection = connection
                return
            self.run.processes.append(process := Process(hello.pid, hello.parent))
        reader = _start(self._read, connection, process)
        self.readers = [*filter(threading.Thread.is_alive, self.readers), reader]

    def _read(self, connection: Connection, process: Process) -> None:
        with connection, contextlib.suppress(OSError, EOFError):
            while True:
                message, waits = connection.recv()
                self._judge(message, process)
                if waits:
                    connection.send_bytes(STOPPED if self.run.stopped else CONTINUE)
        with self.lock:
            process.ended = True
            if process.status_connection:
                process.status_connection.close()

    def _judge(self, message: object, sender: Any) -> None:
        with self.lock:
            try:
                if not self.run.stopped or isinstance(message, Status | RunEnded):
                    self.run.stream.emit(message, sender)
            except Exception as failure:  # without an answer, the sender would block forever
                self.report.not_simulated = str(failure)
                self.run.stopped = True
            if self.run.stopped:
                self.end_processes()

    def _conclude(self) -> None:
        for reader in self.readers:
            reader.join(1)  # lets the last messages arrive
        with self.lock:
            self.end_processes()
            fatal = self.run.fatal_finding
            self._judge(RunEnded(self.failed and not self.run.stopped), None)
            found = [finding for finding in self.report.findings if not self._is_ignored(finding)]
            self.report.findings = [*found, fatal] if fatal else found

    def _is_ignored(self, finding: Finding) -> bool:
        comment = IGNORE_COMMENT.search(Place(finding.file, finding.line).source)
        return finding.kind in (*self.ignore, *re.findall(r"\w+", comment[1] if comment else ""))


def _start(target: Callable, *args: Any) -> threading.Thread:
    thread = threading.Thread(target=target, name=MONITOR, args=args, daemon=True)
    thread.start()
    return thread


@contextlib.contextmanager
def _address() -> Iterator[str | None]:
    """Yields an address for the listener.

    A Unix socket's path is limited to about 100 characters, which a cluster's TMPDIR can exceed.
    """
    if sys.platform == "win32":
        yield None  # a named pipe
        return
    short = None if len(tempfile.gettempdir()) < 70 else "/tmp"
    with tempfile.TemporaryDirectory(prefix="devicesafe-", dir=short) as folder:
        yield os.path.join(folder, "socket")
