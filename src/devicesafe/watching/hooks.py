"""Lets a probe wrap a function for which the simulator emits no event."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from .. import internals
from ..blame import pass_on, raise_if_ours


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
            for name, function in inspect.getmembers(type(probe), inspect.isfunction):
                for target in getattr(function, "targets", ()):
                    internals.wrap(undo, target, functools.partial(_hook, getattr(probe, name)))
        yield


def _hook(method: Callable, original: Callable, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return method(functools.partial(pass_on, original), *args, **kwargs)
    except Exception as error:
        raise_if_ours(error, "a detector")
        raise
