import math
from collections.abc import Collection, Sequence
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from .class_map import ClassMap
from .crops import Crop
from .folders import find_images
from .mask_summary import check_masks, describe_class_shares
from .masks import PALETTE, Mask, align, distance_maps, load_mask
from .pairs import Layout, find_pairs
from .pictures import Pixels, ValueRange, load_pixels, read_picture
from .splits import split_images
from .summary import Summary, describe_skipped, spread, summarize_images


class MaskedPictures(Dataset):
    """Pairs of (image, (mask, distance maps, existence)) from `images/` and `masks/` in `root`.

    `classes` leaves out the background. Pixels with the value `ignore` count for no class.
    A few images are repeated, with other crops, until an epoch has `min_samples`.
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
        self.root, self.layout = Path(root).expanduser(), Layout.from_config(layout)
        self.classes, self.ignore, self.crop = classes, ignore, Crop(crop, augment)
        self.min_samples, self.value_range = min_samples, value_range
        self.class_map = ClassMap(classes, ignore, class_map)
        self.all_pairs = find_pairs(self.root, self.layout, names)
        self._use(self.all_pairs)

    def _use(self, pairs: list[tuple[str, str]]) -> None:
        self.pairs, self.repeats = pairs, max(1, math.ceil(self.min_samples / (len(pairs) or 1)))

    def __len__(self) -> int:
        return len(self.pairs) * self.repeats

    def __getitem__(self, index: int) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor]]:
        whole_image, whole_mask = self._load(self.pairs[index // self.repeats])
        pixels, labels = self.crop.cut_arrays(whole_image.array, whole_mask.labels)
        image, mask = whole_image.to_tensor(pixels), whole_mask.to_classes(labels)
        existence = torch.bincount(mask.flatten() + 1, minlength=self.classes + 2)[2:] > 0
        return image, (mask, distance_maps(mask, self.classes), existence.float())

    def _load(self, files: tuple[str, str]) -> tuple[Pixels, Mask]:
        image, mask = load_pixels(files[0], self.value_range), load_mask(files[1], self.class_map)
        return image, align(mask, image, files, self.layout.turn_masks)

    # The remaining methods are optional. `__init__.py` says what calls each.

    def keep_split(self, split: str, val_share: float) -> None:
        kept = set(split_images(list(dict(self.all_pairs)), self.root, split, val_share))
        self._use([pair for pair in self.all_pairs if pair[0] in kept])

    def list_images(self) -> list[str]:
        return [image for image, _ in self.pairs]

    def leave_out(self, images: Collection[str]) -> None:
        self._use([pair for pair in self.pairs if pair[0] not in images])

    def check_files(self, is_training: bool) -> None:
        check_masks(self.all_pairs, self.class_map, self.layout, self.value_range, is_training)

    def summarize_files(self) -> Summary:
        summary = summarize_images(self.root, self.list_images(), self.value_range)
        masks = (self._load(pair)[1] for pair in spread(self.pairs))
        summary.lines.append(describe_class_shares(masks, self.class_map))
        used = [file for pair in self.all_pairs for file in pair]
        summary.lines += describe_skipped(self.layout.folders(self.root), used)
        return summary

    @staticmethod
    def preview(
        pictures: Tensor, prediction: Sequence[Tensor], target: Sequence[Tensor]
    ) -> list[Tensor]:
        palette = PALETTE.to(pictures.device) / 255
        masks = prediction[0].argmax(1), target[0]
        return [pictures, *(palette[mask].movedim(-1, 1) for mask in masks)]

    @staticmethod
    def find_inputs(source: Path) -> list[list[Path]]:
        return [[Path(file)] for file in find_images(source)]

    @staticmethod
    def read_input(files: list[Path], *, value_range: ValueRange = None) -> Tensor:
        return read_picture(files[0], value_range)

    @staticmethod
    def to_image(prediction: Sequence[Tensor]) -> Image.Image:
        """The pixels are class numbers, and the palette makes them visible."""
        image = Image.fromarray(prediction[0][0].argmax(0).byte().cpu().numpy())
        image.putpalette(PALETTE.flatten().tolist())
        return image
