"""Tells devicesafe's own failures from the user's, so that ours are never reported as a bug.

An exception in a detector, or in the bookkeeping around an op, is ours unless it comes from the
user's own call, which those places make through `pass_on`. The stand-ins for torch's Python
functions let torch's errors through, so there only a slip in our Python code is ours.
"""

import re
import signal
import textwrap
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .errors import CannotSimulate, DeviceError
from .places import owner, traceback_frames

_PASSED_ON = "_passed_on"
_SLIPS = (AttributeError, KeyError, NameError, StopIteration, ZeroDivisionError)
_LOOK_UPS = ("__getattr__", "__getitem__")  # their caller has asked for what is not there
_NO_DRIVER = re.compile(  # from torch's CUDA build, and from its CPU build
    r"no NVIDIA driver|CUDA driver version is insufficient|libcuda\.so"
    r"|not compiled with CUDA|without ATen_cuda|not linked with support for cuda"
)
_LOST_PEER = re.compile(r"gloo.transport|[Tt]imed out")  # NCCL would have lost that rank too


def pass_on(function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """Makes the user's own call. What it raises gets past the nearest `raise_if_ours`."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        vars(error)[_PASSED_ON] = True
        raise


def raise_if_ours(error: Exception, who: str) -> None:
    """Raises CannotSimulate for an exception that `who` has neither passed on nor meant."""
    if vars(error).pop(_PASSED_ON, False):
        raise_if_slip(error)
    elif not _is_meant(error):
        raise _failure(error, who) from error


def raise_if_slip(error: Exception) -> None:
    """Raises CannotSimulate if our own Python code has failed, as on a name that torch lacks."""
    if _is_slip(error):
        raise _failure(error, "the simulation") from error


def reason_not_simulated(error: BaseException) -> str | None:
    """Why an exception says nothing about the user's code, or None if it may be a bug there."""
    if isinstance(error, CannotSimulate):
        return str(error)
    if _is_slip(error):
        return str(_failure(error, "the simulation"))
    # A future keeps only the text of its callback's exception.
    if in_callback := re.search(r"callback: CannotSimulate: (.*)", str(error)):
        return in_callback[1]
    if _NO_DRIVER.search(str(error)):
        return f"virtual GPUs cannot simulate a call that needs the CUDA driver ({summary(error)})"
    if re.match(r"'\S*c10d\.(ProcessGroupGloo|_Options)' object has no attribute", str(error)):
        return f"virtual GPUs cannot simulate NCCL's own attributes ({summary(error)})"
    if _needs_triton(error):
        return f"virtual GPUs cannot simulate Triton ({summary(error)})"
    return None


def summary(error: BaseException) -> str:
    first_line = f"{type(error).__name__}: {error}".splitlines()[0].removesuffix(": ")
    return shortened(first_line)


def shortened(text: str) -> str:
    return textwrap.shorten(text, 240, placeholder=" ...")


def _failure(error: BaseException, who: str) -> CannotSimulate:
    return CannotSimulate(f"{who} failed on torch {torch.__version__} with {summary(error)}")


def _is_slip(error: BaseException) -> bool:
    is_pythons = isinstance(error, _SLIPS) or (
        isinstance(error, IndexError) and str(error).startswith(("tuple index", "list index"))
    )
    is_bad_argument = isinstance(getattr(error, "obj", None), int | float | str | torch.dtype)
    codes = (frame.f_code for frame, _ in traceback_frames(error))
    innermost = next((code for code in codes if code.co_name not in _LOOK_UPS), None)
    if not is_pythons or is_bad_argument or innermost is None or innermost is pass_on.__code__:
        return False
    return owner(innermost.co_filename) == "devicesafe"


def _is_meant(error: Exception) -> bool:
    """Whether a real run would have raised here too, or we have already said why we cannot run."""
    from_peers = (dist.DistNetworkError, dist.DistStoreError)
    if isinstance(error, (DeviceError, CannotSimulate, Warning, RecursionError, *from_peers)):
        return True
    # A signal's handler raises wherever the main thread happens to be.
    handlers = [getattr(signal.getsignal(n), "__code__", None) for n in signal.valid_signals()]
    interrupted = any(frame.f_code in handlers for frame, _ in traceback_frames(error))
    return interrupted or bool(_LOST_PEER.search(str(error)))


def _needs_triton(error: BaseException) -> bool:
    """Whether Triton has asked for a driver, or is missing, as it is beside torch's CPU build."""
    if isinstance(error, ModuleNotFoundError):
        return error.name == "triton"
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback_frames(error))
    return any(
        module.startswith(("triton.runtime.driver", "triton.backends")) for module in modules
    )
