"""The distance maps that `SegmentationLoss` takes as a second target."""

import numpy as np
import torch
from torch import Tensor

REACH = 8  # pixels on each side of a border that a distance map tells apart


def distance_maps(mask: Tensor, classes: int) -> Tensor:
    """[K, H, W]: 0 far outside a class, 8 on its border, 16 deep inside."""
    inside = mask.numpy() == np.arange(1, classes + 1)[:, None, None]
    maps = np.zeros(inside.shape, np.float32)
    for index in np.flatnonzero(inside.any(axis=(1, 2))):
        to_inside, to_outside = _distance_to(np.stack([inside[index], ~inside[index]]))
        signed = np.where(inside[index], to_outside - 0.5, 0.5 - to_inside)
        maps[index] = signed.clip(-REACH, REACH) + REACH
    return torch.from_numpy(maps)


def _distance_to(regions: np.ndarray) -> np.ndarray:
    """Each pixel's Euclidean distance to each region [N, H, W], exact up to REACH.

    Squared distances add, so the search can run along one axis and then along the other.
    """
    far = (REACH + 1) ** 2
    squares = (~regions).astype(np.min_scalar_type(2 * far)) * far
    for _ in range(2):
        nearest = squares.copy()
        for shift in range(1, REACH + 1):
            moved = squares + shift**2
            np.minimum(nearest[:, shift:], moved[:, :-shift], out=nearest[:, shift:])
            np.minimum(nearest[:, :-shift], moved[:, shift:], out=nearest[:, :-shift])
        squares = np.ascontiguousarray(nearest.swapaxes(1, 2))
    return torch.from_numpy(squares).float().sqrt().numpy()
