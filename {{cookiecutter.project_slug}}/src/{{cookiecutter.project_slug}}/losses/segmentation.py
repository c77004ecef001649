"""The loss of the segment task.

Safe to delete if your configs do not name it.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class SegmentationLoss(nn.Module):
    """Cross-entropy + distance error + 0.1 existence error + 10 KL between distance and class.

    For K foreground classes, the prediction is class logits [B, K+1, H, W], distance maps
    [B, K, H, W] and existence logits [B, K]. The target is a mask [B, H, W], distance maps and
    existence flags. It keeps no state between calls.
    """

    class_weights: Tensor | None

    def __init__(
        self, class_weights: Sequence[float] | Tensor | None = None, ignore_index: int = -1
    ) -> None:
        super().__init__()
        weights = None if class_weights is None else torch.as_tensor(class_weights).float()
        self.register_buffer("class_weights", weights, persistent=False)
        self.ignore_index = ignore_index

    def forward(self, prediction: Sequence[Tensor], target: Sequence[Tensor]) -> Tensor:
        # The floor of 1e-6 and the sums over pixels need more than 16 bits.
        dtype = torch.promote_types(prediction[0].dtype, torch.float32)
        logits, distance, existence = (part.to(dtype) for part in prediction)
        mask, true_distance, true_existence = target
        if not logits[:, 1:].shape == distance.shape == true_distance.shape:
            shapes = [list(part.shape) for part in (logits, distance, true_distance)]
            raise ValueError(f"logits must have one channel more than the distance maps: {shapes}")
        log_q = logits.log_softmax(1)
        return (
            self.cross_entropy(log_q, mask)
            + F.mse_loss(distance, true_distance.to(dtype))
            + 0.1 * F.binary_cross_entropy_with_logits(existence, true_existence.to(dtype))
            + 10 * bernoulli_kl(distance.detach().clamp(0, 16) / 16, log_q[:, 1:].exp())
        )

    def cross_entropy(self, log_q: Tensor, mask: Tensor) -> Tensor:
        """Normalised per image. Per batch, every device would need all the devices' logits."""
        counted = mask != self.ignore_index
        labels = mask.long() * counted
        weights = counted.to(log_q.dtype)
        if self.class_weights is not None:
            weights = weights * self.class_weights.to(log_q.dtype)[labels]
        errors = -log_q.gather(1, labels[:, None])[:, 0] * weights
        totals = weights.sum((1, 2))
        return (errors.sum((1, 2)) / torch.where(totals > 0, totals, 1)).mean()


def bernoulli_kl(p: Tensor, q: Tensor) -> Tensor:
    """The mean KL divergence between two maps of probabilities."""
    not_p, not_q = (1 - p).clamp(min=1e-6), (1 - q).clamp(min=1e-6)
    p, q = p.clamp(min=1e-6), q.clamp(min=1e-6)
    return (p * (p / q).log() + not_p * (not_p / not_q).log()).mean()
