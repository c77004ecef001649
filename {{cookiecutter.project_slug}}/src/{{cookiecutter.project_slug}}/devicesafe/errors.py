"""The three things that can go wrong: the user's code, the user's request, or the simulator."""

from collections.abc import Sequence
from typing import NoReturn

import torch

from .places import Place


class DeviceError(RuntimeError):
    """What CUDA would have raised. `rule` names the broken rule, and `operands` what broke it."""

    def __init__(self, message: str, rule: str = "other", operands: Sequence[object] = ()) -> None:
        super().__init__(message)
        self.rule = rule
        self.operands = operands
        self.place: Place | None = None  # the line to blame, if it is not the one that raised

    def __reduce__(self) -> tuple:
        return type(self), (str(self), self.rule)  # the operands stay in their process


class DeviceTypeError(DeviceError, TypeError):
    """The same, where torch raises a TypeError."""


class DeviceValueError(DeviceError, ValueError):
    """The same, where torch raises a ValueError."""


class MissingKernel(DeviceError, NotImplementedError):
    """The same, where torch raises a NotImplementedError."""


class OutOfMemory(DeviceError, torch.OutOfMemoryError):
    """The same, where a GPU is full."""


class BadInput(ValueError):
    """The checker was asked for something that makes no sense."""


class CannotSimulate(Exception):
    """Virtual GPUs cannot run this. It says nothing about whether the code is right."""


def unsupported(what: str) -> NoReturn:
    raise CannotSimulate(f"virtual GPUs cannot simulate {what}")
