"""The base class of a dataset that makes its samples from consecutive frames."""

import itertools
from collections.abc import Collection, Sequence
from pathlib import Path

from torch import Tensor
from torch.utils.data import Dataset

from ...failures import InputError
from ..crops import Crop
from ..pictures import Pixels, ValueRange, load_pixels, read_picture
from ..splits import split_groups
from ..summary import Summary, describe_skipped, summarize_images
from ..writing import Picture, to_image
from .finding import WINDOW, describe_clips, find_clips


class ClipDataset(Dataset):
    """Each five consecutive frames under `root`, from folders of frames, stacks and videos.

    A subclass adds `__getitem__`, which calls `read_frames`. The engine calls the other methods, to
    hold out clips, to describe them, and for `predict`, whose input is the first four frames.
    """

    def __init__(self, root: str | Path, crop: Crop, value_range: ValueRange = None) -> None:
        self.root, self.crop = Path(root).expanduser(), crop
        self.value_range = value_range
        self.clips = self.all_clips = find_clips(self.root)
        self.frames, self.starts = _join(self.clips)

    def __len__(self) -> int:
        return len(self.starts)

    def read_frames(self, index: int) -> list[Tensor]:
        """The same crop of each of the sample's frames, as RGB [3, H, W], from 0 to 1."""
        files = self.frames[self.starts[index] : self.starts[index] + WINDOW]
        images = [load_pixels(file, self.value_range) for file in files]
        for file, image in zip(files, images, strict=True):
            _check_size(file, image.array.shape[:2], files[0], images[0].array.shape[:2])
        crops = self.crop.cut_arrays(*(image.array for image in images))
        return [image.to_tensor(crop) for image, crop in zip(images, crops, strict=True)]

    def keep_split(self, split: str, val_share: float) -> None:
        self.clips = split_groups(self.all_clips, split, val_share, shortest=WINDOW)
        self.frames, self.starts = _join(self.clips)

    def list_images(self) -> list[str]:
        return self.frames

    def list_groups(self) -> dict[str, list[str]]:
        return self.clips

    def leave_out(self, images: Collection[str]) -> None:
        """A frame that is left out cuts its clip in two."""
        pieces = {}
        for name, clip in self.clips.items():
            runs = itertools.groupby(clip, lambda frame: frame in images)
            for number, piece in enumerate(list(run) for is_left, run in runs if not is_left):
                if len(piece) >= WINDOW:
                    pieces[f"{name}, part {number + 1}" if number else name] = piece
        self.clips = pieces
        self.frames, self.starts = _join(self.clips)

    def summarize_files(self) -> Summary:
        summary = summarize_images(self.root, self.frames, self.value_range)
        summary.lines.append(describe_clips(self.clips))
        summary.lines += describe_skipped([self.root], _join(self.all_clips)[0])
        return summary

    @staticmethod
    def find_inputs(source: Path) -> list[list[Path]]:
        frames, starts = _join(find_clips(source))
        return [[Path(frame) for frame in frames[start : start + WINDOW]] for start in starts]

    @staticmethod
    def read_input(files: list[Path], *, value_range: ValueRange = None) -> Tensor:
        # Filled in place, since stacking would hold each large frame twice.
        frames = read_picture(files[0], value_range).repeat(WINDOW - 1, 1, 1, 1)
        for index in range(1, WINDOW - 1):
            frame = read_picture(files[index], value_range)
            _check_size(files[index], frame.shape[1:], files[0], frames.shape[2:])
            frames[index] = frame
            del frame
        return frames

    @staticmethod
    def to_image(prediction: Tensor, *, like: Pixels | None = None) -> Picture:
        return to_image(prediction[0], like)


def _join(clips: dict[str, list[str]]) -> tuple[list[str], list[int]]:
    """All frames in one list, and the indices at which a sample can start within one clip."""
    frames: list[str] = []
    starts: list[int] = []
    for clip in clips.values():
        starts += range(len(frames), len(frames) + len(clip) - WINDOW + 1)
        frames += clip
    return frames, starts


def _check_size(file: object, size: Sequence[int], first: object, expected: Sequence[int]) -> None:
    if size != expected:
        raise InputError(f"{file} differs in size from {first}, which is in the same clip.")
