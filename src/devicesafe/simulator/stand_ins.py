"""Builds stand-ins for CUDA functions: they return a constant, or raise CannotSimulate."""

from collections.abc import Callable
from typing import Any

from ..errors import unsupported


def returns(value: object) -> Callable:
    return lambda *args, **kwargs: value


def refuses(what: str) -> Callable:
    return lambda *args, **kwargs: unsupported(what)


def refusing_class(what: str) -> type:
    """A stand-in that is a class, because libraries use these names in type annotations."""
    return type("Unsupported", (), {"__init__": refuses(what), "create": refuses(what)})


class Partial:
    """An object of which only the given attributes are simulated."""

    def __init__(self, what: str, /, **attributes: Any) -> None:
        vars(self).update(attributes, _what=what)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return refuses(f"{self._what}.{name}")
