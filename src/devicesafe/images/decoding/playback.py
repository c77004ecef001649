"""Gives frames in any order from a decoder that runs only forwards, as a GIF's or a video's does.

The decoder stays open where it stopped, and the frames that it passed last are remembered.
"""

import functools
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from .raster import version_of

REMEMBERED_PIXELS = 32_000_000
OVERHEAD = 2000  # the memory that any frame takes, in pixels
REMEMBERED_FRAMES = 8  # at least, since consecutive samples of a clip overlap

Frames = Iterator[tuple[int, Any]]  # each frame's number, and an object with a width and a height


def frame_of(path: str, number: int, key_frame: int, decode: Callable[[], Frames]) -> Any:
    """`decode` opens a new decoder, which starts at or before frame number `key_frame`."""
    file = path, version_of(path)
    return _player(os.getpid(), threading.get_ident()).play_to(file, number, key_frame, decode)


@functools.cache
def _player(process: int, thread: int) -> "Player":
    """A forked worker must neither use nor close its parent's decoder."""
    return Player()


class Player:
    def __init__(self) -> None:
        self.file: Hashable = None
        self.decoder: Frames = iter(())
        self.position = 0  # the number of the decoder's next frame
        self.remembered: OrderedDict[tuple[Hashable, int], Any] = OrderedDict()
        self.pixels = 0

    def play_to(
        self, file: Hashable, number: int, key_frame: int, decode: Callable[[], Frames]
    ) -> Any:
        if (file, number) in self.remembered:
            return self.remembered[file, number]
        if file != self.file or not key_frame <= self.position <= number:
            self.decoder = decode()
        self.file = None  # a decoder that has failed cannot go on
        for position, frame in self.decoder:
            self._remember((file, position), frame)
            if position == number:
                self.file, self.position = file, number + 1
                return frame
        raise EOFError(f"its frame {number} is missing or damaged")

    def _remember(self, key: tuple[Hashable, int], frame: Any) -> None:
        if key not in self.remembered:
            self.remembered[key] = frame
            self.pixels += frame.width * frame.height + OVERHEAD
        while self.pixels > REMEMBERED_PIXELS and len(self.remembered) > REMEMBERED_FRAMES:
            _, oldest = self.remembered.popitem(last=False)
            self.pixels -= oldest.width * oldest.height + OVERHEAD
