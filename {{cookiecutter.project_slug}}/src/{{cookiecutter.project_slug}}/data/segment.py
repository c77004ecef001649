from collections.abc import Sequence

import torch
from devicesafe.images import Crop, MaskDataset, Pixels, ValueRange
from PIL import Image
from torch import Tensor

from .distances import distance_maps


class MaskedPictures(MaskDataset):
    """Pairs of (image, (mask, distance maps, existence)) from `images/` and `masks/` in `root`.

    `classes` leaves out the background. Pixels with the value `ignore` count for no class.
    """

    def __init__(
        self,
        root: str,
        classes: int = 1,
        ignore: int | None = None,
        crop: int | None = 64,
        augment: bool = True,
        min_samples: int = 1,
        value_range: ValueRange = None,
        class_map: dict | None = None,
        layout: dict | None = None,
        names: str | None = None,
    ) -> None:
        masks = classes, ignore, class_map, layout, names
        super().__init__(root, Crop(crop, augment), min_samples, value_range, *masks)

    def __getitem__(self, index: int) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor]]:
        image, mask = self.read_pair(index)
        existence = torch.bincount(mask.flatten() + 1, minlength=self.classes + 2)[2:] > 0
        return image, (mask, distance_maps(mask, self.classes), existence.float())

    @classmethod
    def preview(
        cls, images: Tensor, prediction: Sequence[Tensor], target: Sequence[Tensor]
    ) -> list[Tensor]:
        """The images that each validation saves side by side."""
        return [images, cls.in_colour(prediction[0].argmax(1)), cls.in_colour(target[0])]

    @staticmethod
    def to_image(prediction: Sequence[Tensor], *, like: Pixels | None = None) -> Image.Image:
        """What `predict` writes for a batch of one."""
        return MaskDataset.as_palette_image(prediction[0][0].argmax(0))
