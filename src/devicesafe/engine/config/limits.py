"""Refuses a config that is too large or too deep, before anything expands it.

OmegaConf limits only YAML aliases, in a loader of its own that reads 007 and 12:30 as numbers.
"""

import re
from dataclasses import dataclass
from typing import Any

import yaml

from ...failures import InputError
from .nested import children

MAX_BYTES = 1_000_000
MAX_VALUES = 25_000  # keys and values, with aliases and references written out
MAX_DEPTH = 32

REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.\[\]-]+)\s*[,}]")
FASTEST_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass
class Extent:
    """The size of a value, with its aliases and references expanded."""

    values: int = 1
    characters: int = 0
    depth: int = 0

    def add(self, part: "Extent", source: str) -> None:
        self.values += part.values
        self.characters += part.characters
        self.depth = max(self.depth, part.depth + 1)
        check_depth(self.depth, source)
        if self.values > MAX_VALUES or self.characters > MAX_BYTES:
            raise InputError(
                f"{source} is too large: the limit is {MAX_VALUES:,} values and {MAX_BYTES:,} "
                "characters, with aliases and references written out. Keep long lists in a file "
                "that your code reads."
            )


def check_yaml(text: str | bytes, source: str) -> None:
    """Measures YAML while parsing it, and raises as soon as it passes a limit."""
    if len(text) > MAX_BYTES:
        raise InputError(f"{source} is too large: the limit is {MAX_BYTES:,} bytes.")
    anchors: dict[str | None, Extent] = {}
    enclosing = [Extent()]
    for event in yaml.parse(text, FASTEST_LOADER):
        if isinstance(event, yaml.CollectionStartEvent):
            anchors[event.anchor] = Extent()
            enclosing.append(anchors[event.anchor])
            check_depth(len(enclosing), source)
        elif isinstance(event, yaml.CollectionEndEvent):
            finished = enclosing.pop()
            enclosing[-1].add(finished, source)
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = Extent(characters=len(event.value))
            enclosing[-1].add(anchors[event.anchor], source)
        elif isinstance(event, yaml.AliasEvent) and event.anchor in anchors:
            if any(anchors[event.anchor] is extent for extent in enclosing):
                raise InputError(f"{source}: the alias *{event.anchor} contains itself.")
            enclosing[-1].add(anchors[event.anchor], source)


def check_references(config: dict[str, Any]) -> None:
    """Measures the merged config with each `${key}` replaced by what it refers to."""
    measured: dict[tuple[str, ...], Extent] = {}
    enclosing: list[tuple[str, ...]] = []

    def measure(path: tuple[str, ...], value: Any) -> Extent:
        if path in enclosing:
            raise InputError(f"{'.'.join(path)} refers to itself.")
        if path not in measured:
            enclosing.append(path)
            check_depth(len(enclosing), "the config")
            extent = Extent(characters=len(value) if isinstance(value, str) else 0)
            for name, child in children(value):
                extent.add(measure((*path, str(name)), child), "the config")
            for target in _references(path, value):
                extent.add(measure(target, look_up(target)), "the config")
            measured[enclosing.pop()] = extent
        return measured[path]

    def look_up(path: tuple[str, ...]) -> Any:
        value: Any = config
        for name in path:
            if isinstance(value, list) and name.isdecimal() and int(name) < len(value):
                value = value[int(name)]
            else:
                value = value.get(name) if isinstance(value, dict) else None
        return value

    measure((), config)


def _references(path: tuple[str, ...], value: Any) -> list[tuple[str, ...]]:
    """Returns the keys that `${...}` in a value refers to. Each leading dot goes up one level."""
    found = REFERENCE.findall(value) if isinstance(value, str) else []
    return [
        (*(path[: -len(dots)] if dots else ()), *re.findall(r"[\w-]+", name))
        for dots, name in found
    ]


def check_depth(depth: int, source: str) -> None:
    if depth > MAX_DEPTH:
        raise InputError(f"{source} is nested too deeply: the limit is {MAX_DEPTH} levels.")
