"""Reads the frames of a video with PyAV."""

import bisect
import functools
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from ...failures import InputError
from .playback import Frames, frame_of
from .raster import UPRIGHT, Raster, check_size, turn_upright, version_of

OLDEST_PYAV = (18, 1)  # releases before 17 give BT.709 video wrong colours
SEEKS = 8  # key frames to try, before a video is decoded from its start
# The EXIF orientation for the signs of a display matrix's upper left 2 x 2 values.
ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


@dataclass
class Index:
    """Finds a frame by its timestamp.

    An AVI has only the times of decoding. Their order of display is learnt as frames are decoded.
    """

    count: int
    pixels: int  # of a frame
    by_decoding_time: bool
    can_seek: bool  # not if timestamps repeat, as in joined files
    times: list[Any] = field(default_factory=list)  # in the order of display
    key_frames: list[int] = field(default_factory=list)  # their numbers, in order

    def learn(self, number: int, frame: av.VideoFrame) -> None:
        if number == len(self.times):
            self.times.append(frame.pts)
            if frame.key_frame and frame.pts is not None and self.can_seek:
                self.key_frames.append(number)


def count_pages(path: str) -> int:
    return _index(path, version_of(path)).count


def read(path: str, page: int, max_pixels: int) -> Raster:
    index = _index(path, version_of(path))
    check_size(path, index.pixels, max_pixels)
    end = bisect.bisect(index.key_frames, page)
    key_frames = index.key_frames[max(end - SEEKS, 0) : end]
    decode = functools.partial(_decode_from, path, index, key_frames, max_pixels)
    frame = frame_of(path, page, max(key_frames, default=0), decode)
    return Raster(turn_upright(_pixels(frame), _orientation(frame)), lossy=True)


@functools.cache
def _index(path: str, version: tuple[int, ...]) -> Index:
    if tuple(map(int, av.__version__.split(".")[:2])) < OLDEST_PYAV:
        raise InputError(f'reading {path} needs a newer PyAV: pip install -e ".[video]"')
    with av.open(os.path.abspath(path)) as file:  # FFmpeg would take `a:b.mp4` for a protocol
        if not file.streams.video:
            raise ValueError("it has no video stream")
        stream = file.streams.video[0]
        packets = (each for each in file.demux(stream) if each.size and not each.is_discard)
        stamps = [(each.pts, each.dts, each.is_keyframe) for each in packets]
        by_decoding_time = file.format.name == "avi" or any(pts is None for pts, _, _ in stamps)
        times = [dts if by_decoding_time else pts for pts, dts, _ in stamps]
        known = [time for time in times if time is not None]
        can_seek = len(set(known)) == len(known)
        index = Index(len(times), stream.width * stream.height, by_decoding_time, can_seek)
    if can_seek and not by_decoding_time:
        stamps.sort()
        index.times = sorted(known)
        index.key_frames = [number for number, (_, _, is_key) in enumerate(stamps) if is_key]
    return index


def _decode_from(path: str, index: Index, key_frames: list[int], max_pixels: int) -> Frames:
    """Gives numbered frames, starting no later than the last of these key frames.

    A seek can land too late, and a decoder can drop frames after one. So each timestamp is
    compared with the index. At a difference, an earlier key frame is tried, and at last the start.
    """
    numbers = {index.times[number]: number for number in key_frames}
    for start in reversed([number for number in key_frames if number > 0]):
        frames = _decode(path, index, index.times[start], max_pixels)
        first = next((frame for frame in frames if frame.key_frame), None)
        if first is not None and first.pts in numbers:
            for number, frame in enumerate(itertools.chain([first], frames), numbers[first.pts]):
                index.learn(number, frame)
                if frame.pts != index.times[number]:
                    break
                yield number, frame
    for number, frame in enumerate(_decode(path, index, None, max_pixels)):
        index.learn(number, frame)
        yield number, frame


def _decode(path: str, index: Index, time: int | None, max_pixels: int) -> Iterator[av.VideoFrame]:
    with av.open(os.path.abspath(path)) as file:
        stream = file.streams.video[0]
        stream.codec_context.options = {"max_pixels": str(max_pixels)}  # the size can change
        if time is not None:
            file.seek(time, stream=stream)
        for packet in file.demux(stream):
            if index.by_decoding_time:
                packet.pts = packet.dts
            yield from packet.decode()


def _pixels(frame: av.VideoFrame) -> np.ndarray:
    components = frame.format.components
    deep = "gray16le" if len(components) == 1 else "rgb48le"
    # A frame's own reformatter would keep its threads for as long as the frame is remembered.
    rgb = VideoReformatter().reformat(frame, format="rgb24" if components[0].bits <= 8 else deep)
    return np.atleast_3d(rgb.to_ndarray())


def _orientation(frame: av.VideoFrame) -> int:
    """Phones store the sensor's rows, and how a player should turn and mirror them."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return UPRIGHT
    values = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]]
    signs = np.round(values / max(np.abs(values).max(), 1))
    return ORIENTATIONS.get(tuple(signs.tolist()), UPRIGHT)
