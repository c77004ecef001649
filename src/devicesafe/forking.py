"""Tells whether this process can fork a child that uses torch."""

import multiprocessing
import os
import platform
import warnings
from collections.abc import Callable
from typing import Any

import torch


def fork(function: Callable[[], object]) -> Any:
    context: Any = multiprocessing.get_context("fork")
    process = context.Process(target=function)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # a thread warning
        process.start()
    return process


def has_fork() -> bool:
    """Windows has no fork. On macOS, system libraries that torch uses can crash a forked child."""
    if platform.system() == "Darwin":
        return False
    return hasattr(os, "fork") and "fork" in multiprocessing.get_all_start_methods()


def can_fork() -> bool:
    """Whether a forked child of this process could train.

    A child would inherit a process group, and cannot use autograd or CUDA once the parent has
    started them. On a machine with a GPU, one backward pass on the CPU starts autograd's threads.
    """
    in_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    is_daemon = multiprocessing.current_process().daemon  # a daemon cannot have children
    if not has_fork() or in_group or is_daemon or torch.cuda._initialized:
        return False
    try:
        probe = fork(_try_backward)
    except (OSError, ValueError):
        return False
    probe.join(20)
    probe.kill()
    return probe.exitcode == 0


def _try_backward() -> None:
    try:
        with torch.enable_grad():
            torch.ones((), requires_grad=True).exp().backward()
    except RuntimeError:
        os._exit(1)
