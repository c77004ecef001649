import torch
import torch.nn.functional as F
from devicesafe.images import Crop, PairDataset, ValueRange
from torch import Tensor


class ImagePairs(PairDataset):
    """Crops of the images in `inputs/`, with those of the same name in `targets/`.

    A target is `scale` times as wide and as high as its input. `crop` counts the input's pixels.
    """

    def __init__(
        self,
        root: str,
        scale: int = 2,
        crop: int | None = 24,
        augment: bool = True,
        min_samples: int = 1,
        value_range: ValueRange = None,
        inputs: str = "inputs",
        targets: str = "targets",
        suffix: str = "",
    ) -> None:
        super().__init__(
            root, Crop(crop, augment), scale, min_samples, value_range, inputs, targets, suffix
        )

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        input, target = self.read_pair(index)
        if self.crop.augment and torch.rand(()) < 0.5:  # with the crop's flips: four directions
            return input.flip(1), target.flip(1)
        return input, target

    def baseline(self, input: Tensor) -> Tensor:
        """The prediction without a model. Its scores are shown beside the model's."""
        return F.interpolate(input, scale_factor=self.scale, mode="bicubic").clamp(0, 1)

    def preview(self, input: Tensor, prediction: Tensor, target: Tensor) -> list[Tensor]:
        """The images that each validation saves side by side."""
        return [self.baseline(input), prediction, target]
