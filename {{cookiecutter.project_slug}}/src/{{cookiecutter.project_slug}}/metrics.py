"""Validation scores: a module that returns a mean over samples, or a torchmetrics `Metric`."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchmetrics import Metric


class PSNR(nn.Module):
    """Peak signal-to-noise ratio in dB, of each image on a scale of 0 to 1. At most 100."""

    higher_is_better = True

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        error = (prediction.float() - target.float()).square().flatten(1).mean(1)
        return -10 * error.clamp(min=1e-10).log10().mean()


class IoU(Metric):
    """Intersection over union of all pixels, as a mean over the foreground classes that occur."""

    higher_is_better = True
    intersection: Tensor
    union: Tensor

    def __init__(self, classes: int = 1, ignore_index: int = -1) -> None:
        super().__init__()
        self.ignore_index = ignore_index
        for name in ("intersection", "union"):
            self.add_state(name, torch.zeros(classes, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, prediction: Sequence[Tensor], target: Sequence[Tensor]) -> None:
        logits, mask = prediction[0], target[0][..., None]
        classes = torch.arange(1, len(self.union) + 1, device=mask.device)
        # One flag for each pixel and class: [B, H, W, classes].
        predicted = (logits.argmax(1)[..., None] == classes) & (mask != self.ignore_index)
        actual = mask == classes
        self.intersection += (predicted & actual).sum((0, 1, 2))
        self.union += (predicted | actual).sum((0, 1, 2))

    def compute(self) -> Tensor:
        return (self.intersection / self.union).nanmean()
