"""Turns a prediction into an image with the depth of its input."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from .pictures import Pixels

Picture = Image.Image | np.ndarray  # Pillow cannot hold colours of 16 bits, so those are an array


def to_image(picture: Tensor, like: Pixels | None = None) -> Picture:
    """Converts a tensor [3, H, W], from 0 to 1. It has 8 bits, or 16 if `like` has over 8.

    The result then has the input's channels, and its values for black and white if 16 bits hold
    them.
    """
    if like is None or like.array.dtype == np.uint8:
        # One channel at a time, which keeps the copies of a large image small.
        channels = [channel.float().clamp(0, 1).mul_(255).round_().byte() for channel in picture]
        return Image.fromarray(torch.stack(channels, dim=-1).cpu().numpy())
    low, high = sorted((like.black, like.white))
    if like.array.dtype.kind == "f" or low < 0 or high > 65535:
        low, high = 0, 65535
    values, is_grey = picture.float().clamp(0, 1), like.array.shape[2] == 1
    values = values.mean(0) if is_grey else values.movedim(0, -1)
    array = values.mul_(high - low).add_(low).round_().cpu().numpy().astype(np.uint16, order="C")
    return Image.fromarray(array) if is_grey else array
