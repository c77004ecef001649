"""A PyTorch training project that gives the same result on any number of devices."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn


def load_model(
    checkpoint: str | Path, overrides: Sequence[str] = (), trust: bool = False
) -> "nn.Module":
    """The trained network, built from the checkpoint's config: on the CPU, and in eval mode.

    `trust` lets the checkpoint call any function: see docs/trust-and-secrets.md.
    """
    from .commands.trained import load_network, read_config  # here, so that --help needs no torch

    return load_network(read_config(checkpoint, overrides, trust), checkpoint)
