"""Cuts a training stream into batches, and finds its place again after an interruption."""

import contextlib
import pickle
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from ....failures import InputError, warn
from ...config import Config
from ..plain_data import NotPlain, decode, digest, encode
from .batches import Place
from .streams import Reading, Stream, pickled

STATE_TIME_SHARE = 0.05  # a `state_dict` that is slow to take is taken only now and then


class Bookmark(NamedTuple):
    """A batch of the stream, and the way back to it."""

    epoch: int
    number: int
    digest: str  # of its samples, to show that the way back has led to the same ones
    state: bytes | None  # the stream's, before the batch `state_number` of this epoch
    state_number: int

    def to_checkpoint(self) -> dict[str, Any]:
        state = None
        with contextlib.suppress(NotPlain):  # then the stream is read again
            state = self.state and encode(pickle.loads(self.state))
        return self._asdict() | {"state": state}

    @classmethod
    def from_checkpoint(cls, saved: dict[str, Any]) -> "Bookmark":
        state = saved["state"] and pickle.dumps(decode(saved["state"]))
        return cls(**saved)._replace(state=state)


class Chunk(NamedTuple):
    samples: list[bytes]  # each is pickled by itself, so that a rank unpickles only its own
    place: Place
    bookmark: Bookmark | None = None


class Cursor:
    """Reads batch after batch of one pass. It reads one ahead, to know which is the last."""

    def __init__(self, reading: Reading, config: Config, start: Bookmark | None = None) -> None:
        self.reading, self.size, self.drop_last = reading, config.batch_size, config.drop_last
        self.has_state = all(hasattr(reading.dataset, n) for n in ("state_dict", "load_state_dict"))
        self.state, self.state_number, self.state_is_due_at = None, 0, 0.0
        self.is_restored = start is not None
        if start and start.state:
            self.state, self.state_number = start.state, start.state_number
            reading.restore(pickle.loads(start.state))
        self.number = self.state_number
        self.ahead = self._read()

    def __iter__(self) -> Iterator[Chunk]:
        while chunk := self.ahead:
            self.ahead = self._read()
            yield chunk._replace(place=chunk.place._replace(is_last=not self.ahead))

    def skip_past(self, bookmark: Bookmark) -> bool:
        """Moves to the batch after the bookmark's. Returns whether that batch was as before."""
        for chunk in self:
            if chunk.place.number >= bookmark.number:
                return chunk.bookmark is not None and chunk.bookmark.digest == bookmark.digest
        return False

    def _read(self) -> Chunk | None:
        if self.has_state and self.number > self.state_number:
            self._take_state()
        samples = self.reading.take(self.size)
        if len(samples) < (self.size if self.drop_last else 1):
            return None
        place, self.number = Place(self.reading.epoch, self.number), self.number + 1
        mark = digest([samples, self.reading.random_state])
        bookmark = Bookmark(place.epoch, place.number, mark, self.state, self.state_number)
        return Chunk(list(map(pickled, samples)), place, bookmark)

    def _take_state(self) -> None:
        if (start := time.monotonic()) >= self.state_is_due_at:
            self.state, self.state_number = self.reading.state(), self.number
            seconds = time.monotonic() - start
            self.state_is_due_at = start + seconds / STATE_TIME_SHARE if seconds > 0.002 else 0


def training_chunks(stream: Stream, config: Config, after: Bookmark | None) -> Iterator[Chunk]:
    """Each batch after the bookmark's, through pass after pass."""
    cursor = _find(stream, config, after) if after else _start(stream, config, 0)
    while True:
        yield from cursor
        following = _next_pass(stream, config, cursor)
        if cursor.is_restored:  # a stream may start each later pass from its loaded state too
            epoch = following.reading.epoch
            if _first_digest(following) != _first_digest(_start(stream, config, epoch)):
                following = _replay_to(stream, config, epoch)
        cursor = following


def _find(stream: Stream, config: Config, bookmark: Bookmark) -> Cursor:
    """Tries the ways back from the quickest to the surest, and takes the first that leads there."""
    if bookmark.state:
        cursor = Cursor(stream.start((config.seed,), bookmark.epoch), config, bookmark)
        if cursor.skip_past(bookmark):
            return cursor
        warn(
            f"the state_dict of {stream.name} does not lead back to the same samples, as with a "
            "shuffle buffer. To continue exactly, the stream is read again from its start."
        )
    if bookmark.epoch and (cursor := _start(stream, config, bookmark.epoch)).skip_past(bookmark):
        return cursor
    if not (cursor := _replay_to(stream, config, bookmark.epoch)).skip_past(bookmark):
        warn(
            f"{stream.name} gives other samples than before the interruption: its data has "
            "changed, or it draws from an unseeded generator. The run continues at the same place."
        )
    return cursor


def _start(stream: Stream, config: Config, epoch: int) -> Cursor:
    if not (cursor := Cursor(stream.start((config.seed,), epoch), config)).ahead:
        reason = "too short for one batch with drop_last" if config.drop_last else "empty"
        raise InputError(f"the stream {stream.name} is {reason}.")
    return cursor


def _next_pass(stream: Stream, config: Config, ended: Cursor) -> Cursor:
    """Iterates the same stream again, as a plain loop does. One that is used up is built anew."""
    epoch = ended.reading.epoch + 1
    cursor = Cursor(Reading(ended.reading.dataset, epoch, (config.seed,)), config)
    return cursor if cursor.ahead else _start(stream, config, epoch)


def _replay_to(stream: Stream, config: Config, epoch: int) -> Cursor:
    """Reads all earlier passes, for a stream that carries something from one to the next."""
    cursor = _start(stream, config, 0)
    for _ in range(epoch):
        for _chunk in cursor:
            pass
        cursor = _next_pass(stream, config, cursor)
    return cursor


def _first_digest(cursor: Cursor) -> str | None:
    return (cursor.ahead and cursor.ahead.bookmark and cursor.ahead.bookmark.digest) or None


def validation_chunks(stream: Stream, config: Config, sizes: list[int]) -> Iterator[Chunk]:
    reading = stream.start((config.seed, "val"))
    for size in sizes:
        if len(samples := reading.take(size)) < size:
            raise InputError(f"the stream {stream.name} has become shorter than {len(stream)}.")
        yield Chunk(list(map(pickled, samples)), Place())
