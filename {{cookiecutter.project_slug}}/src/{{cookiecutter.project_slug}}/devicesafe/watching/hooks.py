"""Lets a probe's method stand around a function that the simulator has no event for."""

import contextlib
import functools
import os
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from ..errors import unsupported


def around(*targets: str) -> Callable[[Callable], Callable]:
    """Marks a method to be called with the original and its arguments, for `module:Class.name`."""

    def mark(method: Callable) -> Callable:
        vars(method)["targets"] = targets
        return method

    return mark


@contextlib.contextmanager
def hooked(*probes: object) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for probe in probes:
            for name, function in vars(type(probe)).items():
                for target in getattr(function, "targets", ()):
                    undo.enter_context(_patch(target, getattr(probe, name)))
        yield


def _patch(target: str, method: Callable) -> contextlib.AbstractContextManager:
    module, _, path = target.partition(":")
    holder, _, name = path.rpartition(".")
    try:
        owner = pkgutil.resolve_name(f"{module}:{holder}")
        original = getattr(owner, name)
    except (ImportError, AttributeError) as error:
        unsupported(f"this release of torch, whose internals have moved: {error}")

    @functools.wraps(original)
    def hook(*args: Any, **kwargs: Any) -> Any:
        return method(original, *args, **kwargs)

    if not holder:
        hook.__module__ = module  # where pickle will find it
    for functions in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        if owner is os and original in functions:  # shutil asks these what os.stat can do
            functions.add(hook)
    return mock.patch.object(owner, name, hook)
