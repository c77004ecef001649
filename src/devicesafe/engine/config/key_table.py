"""The dataclasses as a Markdown page, which docs/config-keys.md holds."""

from collections.abc import Iterator
from dataclasses import Field, fields, is_dataclass
from typing import Any

from omegaconf import MISSING

from .schema import Config

HEADER = """\
# Config keys

[Configuration](configuration.md) explains how to set a key, and what a block is.
A run can continue after a change to a key that *may change*. A change to any other key makes
[another experiment](resuming.md#changing-the-config).

| Key | Default | May change | Meaning |
|---|---|---|---|
"""


def key_table() -> str:
    return HEADER + "\n".join(_rows(Config, ""))


def _rows(section: Any, prefix: str) -> Iterator[str]:
    """A section's own keys in alphabetical order, then those of the sections within it."""
    members = sorted(fields(section), key=lambda field: field.name)
    for field in members:
        if not is_dataclass(field.type):
            may_change = "yes" if field.metadata.get("may_change") else "no"
            cells = [f"`{prefix}{field.name}`", _default(field), may_change, _meaning(field)]
            yield f"| {' | '.join(cells)} |"
    for field in members:
        if is_dataclass(field.type):
            yield from _rows(field.type, f"{prefix}{field.name}.")


def _default(field: Field) -> str:
    value = field.default_factory() if callable(field.default_factory) else field.default
    if "computed_default" in field.metadata:
        return field.metadata["computed_default"]
    if value == MISSING:
        return "required"
    if value is None:
        return "none"
    return f"`{str(value).lower() if isinstance(value, bool) else value}`"


def _meaning(field: Field) -> str:
    meaning = field.metadata.get("description", "")
    if choices := field.metadata.get("choices"):
        meaning += " One of " + ", ".join(f"`{choice}`" for choice in choices) + "."
    return meaning
