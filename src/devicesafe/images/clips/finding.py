"""Finds clips: folders of frames, numbered series within a folder, stacks and videos."""

import importlib.util
import os
import re
import shlex
from pathlib import Path

from ...failures import InputError
from ..decoding.formats import VIDEOS, sequences_of
from ..decoding.names import relative_name
from ..folders import is_picture, walk
from ..summary import count
from .series import find_series

WINDOW = 5  # the frames of one sample: four to see, and one to predict
LABELS = re.compile(r"(?:(.+)[_-])?(gt|masks?|labels?|annotations?)", re.IGNORECASE)


def find_clips(root: Path) -> dict[str, list[str]]:
    """The frames of each clip that is long enough for a sample, by the clip's name."""
    clips: dict[str, list[str]] = {}
    folders = [files for files in walk(root) if any(map(_is_image_or_video, files))]
    unlabelled = [files for files in folders if not _holds_labels(Path(files[0]).parent, root)]
    for files in unlabelled or folders:
        for name, clip in _clips_in_folder(files, root):
            if len(clip) >= WINDOW:
                clips[name if name not in clips else f"{name} {os.path.basename(clip[0])}"] = clip
    if not clips:
        raise InputError(
            f"there is no clip in {root}: a clip is a video, or five or more frames whose names "
            "differ only by a number."
        )
    return clips


def _clips_in_folder(files: list[str], root: Path) -> list[tuple[str, list[str]]]:
    """A clip's name leaves out its first frame's number, which an added frame could change."""
    videos = [file for file in files if _is_clip_video(file)]
    thumbnails = {os.path.splitext(video)[0] for video in videos}
    images = [f for f in files if is_picture(f) and os.path.splitext(f)[0] not in thumbnails]
    sequences = [sequence for image in images for sequence in sequences_of(image)]
    frames = [sequence[0] for sequence in sequences if len(sequence) == 1]
    stacks = [sequence for sequence in sequences if len(sequence) > 1]
    if len(frames) < WINDOW:  # otherwise a video lies beside its own frames
        stacks += [_frames_of(video) for video in videos]

    series = find_series(frames, WINDOW)
    unlabelled = {name: clip for name, clip in series.items() if not _names_labels(name)}
    named = [(relative_name(stack[0], root), stack) for stack in stacks]
    for name, clip in (unlabelled or series).items():
        folder = relative_name(clip[0], root).rpartition("/")[0]
        named.append((f"{folder}/{name}".lstrip("/"), clip))
    return named


def describe_clips(clips: dict[str, list[str]]) -> str:
    listed = [f"{name} ({len(frames)} frames)" for name, frames in clips.items()]
    return f"{count(len(clips), 'clip')}: {', '.join(listed[:8])}{', ...' * (len(listed) > 8)}"


def _holds_labels(folder: Path, root: Path) -> bool:
    """Whether it lies in a folder like `Test001_gt` beside `Test001`, or like `Annotations`."""
    for each in (folder, *folder.parents):
        match = LABELS.fullmatch(each.name) if root in each.parents else None
        if match and (match[1] is None or each.with_name(match[1]).is_dir()):
            return True
    return False


def _names_labels(series: str) -> bool:
    """Whether it is like `*_mask` or `gt_*`."""
    return LABELS.fullmatch(series.replace("*", "").strip("_-")) is not None


def _is_image_or_video(file: str) -> bool:
    return is_picture(file) or file.lower().endswith(VIDEOS)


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
    return sequences_of(video)[0]
