"""Finds multi-GPU bugs on a CPU: virtual GPUs, and a checker that runs a module on them."""

# First, because in a rehearsal's child process this import starts the simulator, which must not
# find its own modules half loaded.
import torch  # noqa: F401

from .errors import CannotSimulate, DeviceError
from .simulator.rehearsal import rehearsal
from .simulator.session import virtual_gpus

__all__ = ["CannotSimulate", "DeviceError", "rehearsal", "virtual_gpus"]
