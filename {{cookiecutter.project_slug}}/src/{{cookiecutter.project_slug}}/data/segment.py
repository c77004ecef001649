import math
import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from ..errors import InputError
from .crops import Crop
from .folders import find_pictures
from .masks import distance_maps, read_mask
from .pictures import read_picture

# A colour for each class, with black for the background.
PALETTE = torch.arange(256)[:, None] * torch.tensor([241, 167, 73]) % 256


class MaskedPictures(Dataset):
    """Pairs of (picture, (mask, distance maps, existence)) from `images/` and `masks/`.

    `classes` leaves out the background. Pixels with the value `ignore` count for no class.
    A few pictures are repeated, with other crops, until an epoch has `min_samples`.
    """

    def __init__(
        self,
        root: str,
        classes: int = 1,
        ignore: int | None = None,
        crop: int | None = 64,
        augment: bool = True,
        min_samples: int = 1,
    ) -> None:
        if not 1 <= classes <= 255:
            raise InputError(f"classes must be from 1 to 255, not {classes}.")
        folder = Path(root).expanduser()
        images, masks = _by_name(folder / "images"), _by_name(folder / "masks")
        for name, image in images.items():
            if name not in masks:
                raise InputError(f"{image} has no mask: expected {folder / 'masks' / name}.png.")
        self.pairs = [(image, masks[name]) for name, image in images.items()]
        self.classes, self.ignore, self.crop = classes, ignore, Crop(crop, augment)
        self.repeats = max(1, math.ceil(min_samples / len(self.pairs)))

    def __len__(self) -> int:
        return len(self.pairs) * self.repeats

    def __getitem__(self, index: int) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor]]:
        image_file, mask_file = self.pairs[index // self.repeats]
        picture, mask = read_picture(image_file), read_mask(mask_file, self.classes, self.ignore)
        if picture.shape[1:] != mask.shape:
            sizes = [f"{z.size(-1)} x {z.size(-2)}" for z in (mask, picture)]
            raise InputError(f"{mask_file} is {sizes[0]} pixels, but {image_file} is {sizes[1]}.")
        picture, mask = self.crop(picture, mask)
        existence = torch.isin(torch.arange(1, self.classes + 1), mask).float()
        return picture, (mask, distance_maps(mask, self.classes), existence)

    @staticmethod
    def preview(
        pictures: Tensor, prediction: Sequence[Tensor], target: Sequence[Tensor]
    ) -> list[Tensor]:
        palette = PALETTE.to(pictures.device) / 255
        masks = prediction[0].argmax(1), target[0]
        return [pictures, *(palette[mask].movedim(-1, 1) for mask in masks)]

    @staticmethod
    def find_inputs(source: Path) -> list[list[Path]]:
        return [[Path(file)] for file in find_pictures(source)]

    @staticmethod
    def read_input(files: list[Path]) -> Tensor:
        return read_picture(files[0])

    @staticmethod
    def to_image(prediction: Sequence[Tensor]) -> Image.Image:
        """The pixels are class numbers, and the palette makes them visible."""
        image = Image.fromarray(prediction[0][0].argmax(0).byte().cpu().numpy())
        image.putpalette(PALETTE.flatten().tolist())
        return image


def _by_name(folder: Path) -> dict[str, str]:
    files: dict[str, str] = {}
    for file in find_pictures(folder):
        # macOS and others spell accents in file names differently.
        name = unicodedata.normalize("NFC", os.path.splitext(file)[0][len(str(folder)) + 1 :])
        if files.setdefault(name, file) != file:
            raise InputError(f"{files[name]} and {file} share a name, so they cannot be paired.")
    return files
