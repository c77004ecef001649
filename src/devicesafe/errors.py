"""The exceptions: a fault in the user's code, a bad argument, or a limit of the simulator."""

from collections.abc import Sequence
from typing import NoReturn

import torch

from .places import Place


class DeviceError(RuntimeError):
    """An error that CUDA would have raised.

    `rule` names the broken rule, and `operands` are the values that broke it.
    """

    def __init__(self, message: str, rule: str = "other", operands: Sequence[object] = ()) -> None:
        super().__init__(message)
        self.rule = rule
        self.operands = operands
        self.place: Place | None = None  # the line to blame, if it is not the one that raised

    def __reduce__(self) -> tuple:
        return type(self), (str(self), self.rule)  # the operands are not sent between processes


class DeviceTypeError(DeviceError, TypeError):
    """A DeviceError for which torch raises a TypeError."""


class DeviceValueError(DeviceError, ValueError):
    """A DeviceError for which torch raises a ValueError."""


class MissingKernel(DeviceError, NotImplementedError):
    """A DeviceError for an op or a dtype that CUDA has no kernel for."""


class OutOfMemory(DeviceError, torch.OutOfMemoryError):
    """A DeviceError for a full GPU."""


class BadInput(ValueError):
    """An argument or a command-line option is invalid."""


class CannotSimulate(Exception):
    """Virtual GPUs cannot run this. It says nothing about whether the code is right."""


def unsupported(what: str) -> NoReturn:
    raise CannotSimulate(f"virtual GPUs cannot simulate {what}")
