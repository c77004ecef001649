"""Walks the nested dicts and lists of a config. A key is dotted, such as `model.widths.0`."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any


def walk(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the value and everything inside it, each with its key."""
    yield key, value
    for name, item in children(value):
        yield from walk(item, _join(key, name))


def children(value: Any) -> Iterable[tuple[Any, Any]]:
    """A dict's values by name, or a list's by index. A leaf has none."""
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, list | tuple) else ()


def map_leaves(function: Callable[[str, Any], Any], value: Any, key: str = "") -> Any:
    """Copies the value, with `function(key, leaf)` in place of each leaf. Tuples become lists."""
    if isinstance(value, dict):
        return {name: map_leaves(function, item, _join(key, name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_leaves(function, item, _join(key, index)) for index, item in enumerate(value)]
    return function(key, value)


def is_block(value: Any) -> bool:
    return isinstance(value, dict) and "_target_" in value


def escape(value: Any) -> Any:
    """Escapes each `${` in resolved values, which would be resolved again when read back."""

    def escaped(key: str, leaf: Any) -> Any:
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", leaf) if isinstance(leaf, str) else leaf

    return map_leaves(escaped, value)


def _join(key: str, name: Any) -> str:
    return f"{key}.{name}" if key else str(name)
