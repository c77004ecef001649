"""Finds multi-GPU bugs on a CPU: virtual GPUs, and a checker that runs a module on them."""

# This import comes first. In a child process of `rehearsal` it starts the simulator, which must
# not find its own modules partly imported.
import torch  # noqa: F401

from .checker.report import Finding, Report
from .checker.schedule import assert_device_safe, check
from .errors import BadInput, CannotSimulate, DeviceError
from .simulator.rehearsal import rehearsal
from .simulator.session import virtual_gpus
from .watching.report import RunReport
from .watching.session import watch

__version__ = "0.2.0"

__all__ = [
    "BadInput",
    "CannotSimulate",
    "DeviceError",
    "Finding",
    "Report",
    "RunReport",
    "assert_device_safe",
    "check",
    "rehearsal",
    "virtual_gpus",
    "watch",
]
