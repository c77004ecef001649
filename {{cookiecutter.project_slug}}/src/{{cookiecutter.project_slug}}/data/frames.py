import torch
from devicesafe.images import ClipDataset, Crop, ValueRange
from torch import Tensor


class Clips(ClipDataset):
    """Pairs of (four frames, the next one). A clip is a folder of frames, a stack or a video."""

    def __init__(
        self, root: str, crop: int | None = 64, augment: bool = True, value_range: ValueRange = None
    ) -> None:
        super().__init__(root, Crop(crop, augment), value_range)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        *seen, following = self.read_frames(index)
        return torch.stack(seen), following

    @staticmethod
    def baseline(frames: Tensor) -> Tensor:
        """The prediction without a model. Its scores are shown beside the model's."""
        return frames[:, -1]

    @staticmethod
    def preview(frames: Tensor, prediction: Tensor, target: Tensor) -> list[Tensor]:
        """The images that each validation saves side by side."""
        return [frames[:, -1], prediction, target]
