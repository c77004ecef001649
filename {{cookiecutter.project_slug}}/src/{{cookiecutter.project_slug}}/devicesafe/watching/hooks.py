"""Lets a probe wrap a function for which the simulator emits no event."""

import contextlib
import functools
import os
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from ..errors import unsupported


def around(*targets: str) -> Callable[[Callable], Callable]:
    """Marks a probe's method to be called in place of each target, given as `module:Class.name`.

    The method gets the original function, followed by the call's arguments.
    """

    def mark(method: Callable) -> Callable:
        vars(method)["targets"] = targets
        return method

    return mark


@contextlib.contextmanager
def hooked(*probes: object) -> Iterator[None]:
    """Installs the probes' `@around` methods for the duration of the block."""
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
        hook.__module__ = module  # so that pickle can find it
    for functions in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        if owner is os and original in functions:  # shutil checks these sets for os.stat
            functions.add(hook)
    return mock.patch.object(owner, name, hook)
