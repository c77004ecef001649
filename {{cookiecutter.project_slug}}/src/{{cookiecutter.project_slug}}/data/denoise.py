import torch
from devicesafe.images import Crop, ImageDataset, ValueRange, grey_level
from torch import Tensor


class NoisyPictures(ImageDataset):
    """Pairs of (noisy, clean) crops of the images under `root`.

    `noise` is a standard deviation where white is 1, or a fraction such as "25/255".
    """

    def __init__(
        self,
        root: str,
        noise: float | str = 0.1,
        crop: int | None = 64,
        augment: bool = True,
        min_samples: int = 1,
        value_range: ValueRange = None,
    ) -> None:
        self.noise = grey_level(noise, "noise")
        super().__init__(root, Crop(crop, augment), min_samples, value_range)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        clean = self.read_crop(index)
        if self.crop.augment:  # shuffle the channels, so that a few images do not teach their hues
            clean = clean[torch.randperm(3)]
        return clean + self.noise * torch.randn(clean.shape), clean

    @staticmethod
    def baseline(noisy: Tensor) -> Tensor:
        """The prediction without a model. Its scores are shown beside the model's."""
        return noisy

    @staticmethod
    def preview(noisy: Tensor, prediction: Tensor, clean: Tensor) -> list[Tensor]:
        """The images that each validation saves side by side."""
        return [noisy, prediction, clean]
