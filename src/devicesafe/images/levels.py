"""Reads a setting on the scale of an image's values, where white is 1."""

import math

from ..failures import InputError
from . import run_rules


def grey_level(value: float | str, name: str) -> float:
    """A number, or a fraction such as "25/255". `name` is the dataset's argument, for messages."""
    amount, _, white = str(value).partition("/")
    try:
        level = float(amount) / float(white or 1)
    except (ValueError, ZeroDivisionError):
        raise InputError(
            f"{name} must be a number, or a fraction like 25/255, not {value}."
        ) from None
    if not 0 <= level < math.inf:
        raise InputError(f"{name} must be at least 0, not {value}.")
    if level > 1 and not white:
        run_rules.refuse(
            name,
            f"{name}={value} would drown the image, since white is 1. For grey levels, set "
            f"data.train.{name}={value}/255 (that is {level / 255:.3g}). If you do mean that much, "
            f"write {value}/1 instead.",
        )
    return level
