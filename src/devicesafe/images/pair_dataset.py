"""The base class of a dataset that makes its samples from an input image and a target image."""

import os
from pathlib import Path

from torch import Tensor

from ..failures import InputError
from .crops import Crop
from .dataset import ImageDataset
from .decoding.formats import pages_of
from .folders import by_name, find_image_files
from .pictures import Pixels, ValueRange, load_pixels
from .summary import describe_skipped, spread


class PairDataset(ImageDataset):
    """The images in the folders `inputs` and `targets` of `root`, matched by name.

    A subclass adds `__getitem__`, which calls `read_pair`. A target's sides are `scale` times its
    input's. `suffix` is what follows the shared part of an input's name, such as x2.
    """

    def __init__(
        self,
        root: str | Path,
        crop: Crop,
        scale: int = 1,
        min_samples: int = 1,
        value_range: ValueRange = None,
        inputs: str = "inputs",
        targets: str = "targets",
        suffix: str = "",
    ) -> None:
        if scale < 1:
            raise InputError(f"scale must be at least 1, not {scale}.")
        self.scale = scale
        self.folders = [Path(root).expanduser() / name for name in (inputs, targets)]
        self.input_of = _match(self.folders[0], self.folders[1], suffix)
        super().__init__(root, crop, min_samples, value_range)

    def read_pair(self, index: int) -> tuple[Tensor, Tensor]:
        """The same part of the scene from both images, as RGB [3, H, W], from 0 to 1."""
        images = self._load(self.file_of(index))
        crops = self.crop.cut_arrays(*(image.array for image in images))
        return images[0].to_tensor(crops[0]), images[1].to_tensor(crops[1])

    def check_files(self, is_training: bool) -> None:
        for target in spread(self.files):
            self._load(target)

    def _load(self, target: str) -> list[Pixels]:
        files = self.input_of[target], target
        images = [load_pixels(file, self.value_range) for file in files]
        (height, width), size = (image.array.shape[:2] for image in images)
        if size != (height * self.scale, width * self.scale):
            scale = size[0] // height
            is_multiple = scale and size == (height * scale, width * scale)
            remedy = f"Set model.scale={scale}." if is_multiple else "Crop or resize one of them."
            raise InputError(
                f"{files[0]} is {width} x {height} pixels, so at scale {self.scale} {target} "
                f"cannot be {size[1]} x {size[0]}. {remedy}"
            )
        return images

    def _find_files(self) -> list[str]:
        """The targets, which tell a copy of a scene even if its input was degraded anew."""
        return list(self.input_of)

    def _describe_further(self) -> list[str]:
        used = [*self.input_of, *self.input_of.values()]
        return [f"each with an input in {self.folders[0]}", *describe_skipped(self.folders, used)]


def _match(inputs: Path, targets: Path, suffix: str) -> dict[str, str]:
    """Maps each target to its input. Stacks are matched page by page."""
    for folder, argument in ((inputs, "inputs"), (targets, "targets")):
        if not folder.is_dir():
            raise InputError(f"there is no folder {folder}. Name yours as `{argument}`.")
    if os.path.samefile(inputs, targets):
        raise InputError(f"inputs and targets are the same folder, {inputs}.")
    by_input = by_name(find_image_files(inputs), inputs, suffix)
    by_target = by_name(find_image_files(targets), targets)
    for name in sorted(by_input.keys() ^ by_target.keys()):
        file, folder = (by_input[name], targets) if name in by_input else (by_target[name], inputs)
        raise InputError(
            f"{file} has no partner of the same name in {folder}. If the inputs' names end in "
            "something like x2, set that as `suffix`."
        )
    matched: dict[str, str] = {}
    for name, target in by_target.items():
        pages = pages_of(target), pages_of(by_input[name])
        if len(pages[0]) != len(pages[1]):
            raise InputError(f"{target} and {by_input[name]} differ in their number of pages.")
        matched |= zip(*pages, strict=True)
    return matched
