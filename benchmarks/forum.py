"""The losses as the forum posts compute them."""

import torch
import torch.nn.functional as F
from torch import Tensor


def gradient_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """Four dense convolutions on padded copies."""
    eye = torch.eye(prediction.size(1), device=prediction.device)
    step = torch.stack([-eye, eye], dim=-1)
    errors = []
    for kernel, padding in ((step[:, :, None], (0, 1, 0, 0)), (step[..., None], (0, 0, 0, 1))):
        ours, theirs = (F.conv2d(F.pad(z, padding), kernel).abs() for z in (prediction, target))
        errors.append((theirs - ours).abs())
    return (errors[0] + errors[1]).mean()


def segmentation_loss(prediction: tuple[Tensor, ...], target: tuple[Tensor, ...]) -> Tensor:
    """The KL term in a Python loop over images and classes."""
    logits, distance, existence = prediction
    ps, qs = distance.detach().clamp(0, 16) / 16, logits.softmax(1)[:, 1:]
    kl = logits.new_zeros(())
    for image in range(ps.size(0)):
        for number in range(ps.size(1)):
            p, q = ps[image, number], qs[image, number]
            p, not_p, q, not_q = (z.clamp(min=1e-6) for z in (p, 1 - p, q, 1 - q))
            kl = kl + (p * (p / q).log() + not_p * (not_p / not_q).log()).mean()
    return (
        F.cross_entropy(logits, target[0], ignore_index=-1)
        + F.mse_loss(distance, target[1])
        + 0.1 * F.binary_cross_entropy(existence.sigmoid(), target[2])
        + 10 * kl / (ps.size(0) * ps.size(1))
    )
