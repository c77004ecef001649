"""Reads the frames of a video with PyAV."""

import functools
import itertools
import os
from typing import Any

import av
import numpy as np

from .raster import Raster, check_size

BLOCK = 8  # frames decoded together, since each read has to start from a key frame


def count_pages(path: str) -> int:
    return len(_timestamps(path, os.stat(path).st_ctime_ns))


def read(path: str, page: int, max_pixels: int) -> Raster:
    block = _decode_block(path, os.stat(path).st_ctime_ns, page - page % BLOCK)
    if page % BLOCK >= len(block):
        raise EOFError(f"its frame {page} is missing or damaged")
    pixels = block[page % BLOCK]
    check_size(path, pixels.shape[0] * pixels.shape[1], max_pixels)
    return Raster(pixels, lossy=True)


@functools.lru_cache(maxsize=256)
def _timestamps(path: str, changed: int) -> list[Any]:
    """One for each frame, in the order of display. `changed` renews the entry of a changed file."""
    with av.open(os.path.abspath(path)) as file:  # FFmpeg would take `a:b.mp4` for a protocol
        if not file.streams.video:
            raise ValueError("it has no video stream")
        times = [each.pts for each in file.demux(video=0) if each.size and not each.is_discard]
    return times if None in times else sorted(times)


@functools.lru_cache(maxsize=2)
def _decode_block(path: str, changed: int, first: int) -> list[np.ndarray]:
    times = _timestamps(path, changed)
    frames = [] if None in times else _seek_and_decode(path, times[first : first + BLOCK])
    if not frames:
        with av.open(os.path.abspath(path)) as file:
            frames = list(itertools.islice(file.decode(video=0), first, first + BLOCK))
    # Phones store the sensor's rows, and the angle by which a player should turn them.
    return [np.rot90(_pixels(each), round(each.rotation / 90)) for each in frames]


def _pixels(frame: av.VideoFrame) -> np.ndarray:
    components = frame.format.components
    if components[0].bits <= 8:
        return frame.to_ndarray(format="rgb24")
    return np.atleast_3d(frame.to_ndarray(format="gray16le" if len(components) == 1 else "rgb48le"))


def _seek_and_decode(path: str, times: list[int]) -> list[av.VideoFrame]:
    """The frames with these timestamps, or none if the file does not allow an exact seek."""
    with av.open(os.path.abspath(path)) as file:
        if not times or file.format.name == "avi":  # its timestamps follow the order of decoding
            return []
        file.seek(times[0], stream=file.streams.video[0])
        decoded = itertools.dropwhile(lambda frame: not frame.key_frame, file.decode(video=0))
        wanted = itertools.dropwhile(lambda frame: (frame.pts or 0) < times[0], decoded)
        frames = list(itertools.islice(wanted, len(times)))
    return frames if [frame.pts for frame in frames] == times else []
