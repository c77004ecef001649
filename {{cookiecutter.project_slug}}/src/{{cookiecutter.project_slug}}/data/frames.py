import shlex
from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from ..errors import InputError
from .crops import Crop
from .folders import is_picture, walk
from .pictures import read_picture, to_image

VIDEOS = (".mp4", ".mov", ".avi", ".mkv", ".webm", ".m4v", ".mpg", ".mpeg", ".wmv")


class Clips(Dataset):
    """Pairs of (four frames, the next one). Each folder of pictures under `root` is a clip."""

    def __init__(self, root: str, crop: int | None = 64, augment: bool = True) -> None:
        self.frames, self.starts = _find_clips(Path(root).expanduser())
        self.crop = Crop(crop, augment)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        start = self.starts[index]
        frames = self.crop(*_read_frames(self.frames[start : start + 5]))
        return torch.stack(frames[:4]), frames[4]

    @staticmethod
    def baseline(frames: Tensor) -> Tensor:
        return frames[:, -1]

    @staticmethod
    def preview(frames: Tensor, prediction: Tensor, target: Tensor) -> list[Tensor]:
        return [frames[:, -1], prediction, target]

    @staticmethod
    def find_inputs(source: Path) -> list[list[Path]]:
        frames, starts = _find_clips(source)
        return [[Path(frame) for frame in frames[start : start + 5]] for start in starts]

    @staticmethod
    def read_input(files: list[Path]) -> Tensor:
        return torch.stack(_read_frames(files)[:4])

    @staticmethod
    def to_image(prediction: Tensor) -> Image.Image:
        return to_image(prediction[0])


def _find_clips(root: Path) -> tuple[list[str], list[int]]:
    """All frames, and the places where five of one clip start."""
    frames: list[str] = []
    starts: list[int] = []
    for files in walk(root):
        clip = [file for file in files if is_picture(file)]
        for video in (file for file in files if file.lower().endswith(VIDEOS)):
            folder = Path(video).with_suffix("")
            if len(clip) < 5 and not folder.is_dir():  # else it lies beside its frames
                file, into = shlex.quote(video), shlex.quote(str(folder))
                raise InputError(
                    f"{video} is a video, but a clip is a folder of frames. Extract them: "
                    f"mkdir {into} && ffmpeg -i {file} {into}/%06d.png"
                )
        starts += range(len(frames), len(frames) + len(clip) - 4)
        frames += clip
    if not starts:
        raise InputError(f"there is no clip in {root}: a clip is a folder of five or more frames.")
    return frames, starts


def _read_frames(files: Sequence[str | Path]) -> list[Tensor]:
    frames = [read_picture(file) for file in files]
    for file, frame in zip(files, frames, strict=True):
        if frame.shape != frames[0].shape:
            raise InputError(f"{file} differs in size from {files[0]}, which is in the same clip.")
    return frames
