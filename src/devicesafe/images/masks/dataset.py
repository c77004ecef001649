"""The base class of a dataset that makes its samples from images and their masks."""

from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from ..crops import Crop
from ..dataset import ImageDataset
from ..pictures import Pixels, ValueRange, load_pixels
from ..summary import describe_skipped, spread
from .class_map import ClassMap
from .pairs import Layout, find_pairs
from .reading import Mask, align, load_mask
from .summary import check_masks, describe_class_shares

# A colour for each class, with black for the background.
PALETTE = torch.arange(256)[:, None] * torch.tensor([241, 167, 73]) % 256


class MaskDataset(ImageDataset):
    """The images and masks under `root`. A subclass adds `__getitem__`, which calls `read_pair`.

    `classes` leaves out the background. The manual's data.md explains the other arguments.
    """

    def __init__(
        self,
        root: str | Path,
        crop: Crop,
        min_samples: int = 1,
        value_range: ValueRange = None,
        classes: int = 1,
        ignore: int | None = None,
        class_map: dict | None = None,
        layout: dict | None = None,
        names: str | None = None,
    ) -> None:
        self.classes, self.layout = classes, Layout.from_config(layout)
        self.class_map = ClassMap(classes, ignore, class_map)
        self.mask_of = dict(find_pairs(Path(root).expanduser(), self.layout, names))
        super().__init__(root, crop, min_samples, value_range)

    def read_pair(self, index: int) -> tuple[Tensor, Tensor]:
        """The same crop of an image [3, H, W] and of its classes [H, W]. Ignored pixels are -1."""
        image, mask = self._load(self.file_of(index))
        pixels, labels = self.crop.cut_arrays(image.array, mask.labels)
        return image.to_tensor(pixels), mask.to_classes(labels)

    def check_files(self, is_training: bool) -> None:
        pairs = list(self.mask_of.items())
        check_masks(pairs, self.class_map, self.layout, self.value_range, is_training)

    @staticmethod
    def in_colour(masks: Tensor) -> Tensor:
        """Turns classes [B, H, W] into images [B, 3, H, W], for `preview`."""
        return (PALETTE.to(masks.device) / 255)[masks].movedim(-1, 1)

    @staticmethod
    def as_palette_image(mask: Tensor) -> Image.Image:
        """For `to_image`. The pixels are the classes [H, W], and the palette makes them visible."""
        image = Image.fromarray(mask.byte().cpu().numpy())
        image.putpalette(PALETTE.flatten().tolist())
        return image

    def _load(self, file: str) -> tuple[Pixels, Mask]:
        files = file, self.mask_of[file]
        image, mask = load_pixels(file, self.value_range), load_mask(files[1], self.class_map)
        return image, align(mask, image, files, self.layout.turn_masks)

    def _find_files(self) -> list[str]:
        return list(self.mask_of)

    def _describe_further(self) -> list[str]:
        masks = (self._load(file)[1] for file in spread(self.files))
        used = [*self.mask_of, *self.mask_of.values()]
        skipped = describe_skipped(self.layout.folders(self.root), used)
        return [describe_class_shares(masks, self.class_map), *skipped]
