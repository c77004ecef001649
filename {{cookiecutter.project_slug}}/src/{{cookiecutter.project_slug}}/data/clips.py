"""Finds clips: folders of frames, numbered series within a folder, stacks and videos."""

import importlib.util
import itertools
import os
import re
import shlex
from collections import Counter
from pathlib import Path

from ..errors import InputError
from .decoding.formats import VIDEOS, pages_of
from .folders import is_picture, relative_name, walk
from .summary import count

WINDOW = 5  # the frames of one sample: four to see, and one to predict
LABEL_FOLDER = re.compile(r"(.+)[_-](gt|masks?|labels?)", re.IGNORECASE)


def find_clips(root: Path) -> dict[str, list[str]]:
    """The frames of each clip that is long enough for a sample, by the clip's name."""
    clips: dict[str, list[str]] = {}
    for files in walk(root):
        if not files or _holds_labels(Path(files[0]).parent, root):
            continue
        contents = {file: pages_of(file) for file in files if is_picture(file)}
        frames = [file for file, pages in contents.items() if len(pages) == 1]
        if len(frames) < WINDOW:  # otherwise a video lies beside its own frames
            contents |= {video: _frames_of(video) for video in files if _is_clip_video(video)}
        stacks = [pages for pages in contents.values() if len(pages) > 1]
        for clip in [*_series(frames), *stacks]:
            if len(clip) >= WINDOW:
                name = relative_name(clip[0], root)
                # Without the first frame's number, which an added frame could change.
                name = name if clip in stacks else _without_counter(name)[0]
                clips[name if name not in clips else clip[0]] = clip
    if not clips:
        raise InputError(
            f"there is no clip in {root}: a clip is a folder of five or more frames, or a video."
        )
    return clips


def describe_clips(clips: dict[str, list[str]]) -> str:
    listed = [f"{name} ({len(frames)} frames)" for name, frames in clips.items()]
    return f"{count(len(clips), 'clip')}: {', '.join(listed[:8])}{', ...' * (len(listed) > 8)}"


def _holds_labels(folder: Path, root: Path) -> bool:
    """Whether it is like `Test001_gt` beside `Test001`."""
    match = LABEL_FOLDER.fullmatch(folder.name)
    return match is not None and root in folder.parents and folder.with_name(match[1]).is_dir()


def _is_clip_video(file: str) -> bool:
    """Whether it is a video whose frames have not been extracted into a folder of its name."""
    return file.lower().endswith(VIDEOS) and not os.path.isdir(os.path.splitext(file)[0])


def _frames_of(video: str) -> list[str]:
    if importlib.util.find_spec("av") is None:
        file, into = shlex.quote(video), shlex.quote(os.path.splitext(video)[0])
        raise InputError(
            f'{video} is a video. To read it: pip install -e ".[video]". '
            f"Or extract its frames: mkdir {into} && ffmpeg -i {file} {into}/%06d.png"
        )
    return pages_of(video)


def _series(frames: list[str]) -> list[list[str]]:
    """Separates a folder's frames, such as a_1, a_2, b_1 and b_2, into one list for each video."""
    series: dict[str, list[tuple[int, str]]] = {}
    for frame in frames:
        name, counter = _without_counter(os.path.splitext(os.path.basename(frame))[0])
        series.setdefault(name.lower(), []).append((counter, frame))
    steps = Counter(b[0] - a[0] for each in series.values() for a, b in itertools.pairwise(each))
    # Timestamps such as 1305031102.175304 also differ before their last number, but by digits
    # alone, and that number does not count in even steps.
    words_differ = len({re.sub(r"\d+", "", name) for name in series}) > 1
    counts_evenly = max(steps.values(), default=0) >= 0.8 * steps.total()
    if len(series) <= len(frames) / 2 and (words_differ or counts_evenly):
        return [[frame for _, frame in each] for each in series.values()]
    return [frames]


def _without_counter(name: str) -> tuple[str, int]:
    """Splits `walk/a_012` into `walk/a_*` and 12."""
    match = re.fullmatch(r"(.*?)(\d+)([^\d/]*)", name, re.DOTALL)
    return (f"{match[1]}*{match[3]}", int(match[2])) if match else (name, 0)
