"""The progress bar, which is shown only on a terminal."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import Any, TextIO

from rich import progress
from rich.console import Console

REDRAW_SECONDS = 0.1


class ProgressBar:
    """A bar that is redrawn only between batches, and erased before any other output.

    That leaves the terminal to a debugger's prompt, which rich's own redirection would not.
    """

    def __init__(self, start: int, last_step: int | None) -> None:
        self.bar = progress.Progress(
            progress.MofNCompleteColumn(),
            progress.BarColumn(),
            progress.TimeRemainingColumn(),
            "{task.description}",
            console=Console(file=sys.stdout),
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self.task = self.bar.add_task("", total=last_step, completed=start)
        self.active = self.in_mid_line = False
        self.drawn_at = 0.0

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        self.active = self.bar.console.is_interactive
        if not self.active:
            yield
            return
        out, err = _BarErasingStream(sys.stdout, self), _BarErasingStream(sys.stderr, self)
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            try:
                self.update()
                yield
            finally:
                self.active = False
                self.erase()

    def update(self, step: int | None = None, note: str | None = None) -> None:
        if not self.active:
            return
        self.bar.update(self.task, completed=step, description=note)
        if not self.bar.live.is_started:
            if self.in_mid_line:  # the bar would replace the unfinished line
                print()
            self.bar.start()
        elif time.monotonic() - self.drawn_at > REDRAW_SECONDS:
            self.bar.refresh()
            self.drawn_at = time.monotonic()

    def erase(self) -> None:
        if self.bar.live.is_started:
            self.bar.stop()


class _BarErasingStream:
    """Wraps stdout or stderr, to erase the bar before each write."""

    def __init__(self, stream: TextIO, bar: ProgressBar) -> None:
        self.stream, self.bar = stream, bar

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        if text:
            self.bar.erase()
            self.bar.in_mid_line = not text.endswith("\n")
        return self.stream.write(text)

    def flush(self) -> None:
        self.stream.flush()
