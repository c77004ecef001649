"""Converts text to the type that its key or argument takes.

`${oc.env:...}` gives only text. So does the parser for `root`, which it takes for a folder's name.
"""

import re
import typing
from types import NoneType, UnionType
from typing import Any

from .nested import map_leaves

NUMBER = r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?"
WORDS = {
    **dict.fromkeys(["true", "yes", "on"], True),
    **dict.fromkeys(["false", "no", "off"], False),
    **dict.fromkeys(["none", "null"], None),
}


def from_text(value: Any, annotation: Any) -> Any:
    """Converts text that spells a number, a truth value or null, unless `annotation` takes text.

    Anything else is returned as it is, for the caller to check.
    """
    kinds = set(kinds_of(annotation))
    if isinstance(annotation, str):  # as under `from __future__ import annotations`
        names = annotation.split(" | ")
        kinds = {kind for kind in (int, float, bool, str, NoneType) if kind.__name__ in names}
    if isinstance(value, list | dict):  # dict[str, float] and list[int] hold numbers
        items = {typing.get_args(kind)[-1] for kind in kinds if typing.get_args(kind)}
        return as_numbers(value) if items and items <= {int, float} else value
    if not isinstance(value, str) or str in kinds or not kinds & {int, float, bool}:
        return value
    text = value.strip().lower()
    if text in WORDS and type(WORDS[text]) in kinds:
        return WORDS[text]
    if re.fullmatch(NUMBER, text):
        return int(text) if text.lstrip("+-").isdecimal() else float(text)
    return value


def as_numbers(value: Any) -> Any:
    """Converts each text in a nested value that spells a number."""
    return map_leaves(lambda _, leaf: from_text(leaf, float), value)


def as_whole_number(value: Any, annotation: Any) -> Any:
    """Lets 1e3, which is read as a float, stand for an int."""
    kinds = kinds_of(annotation)
    takes_int = int in kinds and float not in kinds
    return int(value) if takes_int and isinstance(value, float) and value.is_integer() else value


def kinds_of(annotation: Any) -> tuple[Any, ...]:
    """Returns the members of a union annotation, or else the annotation alone."""
    is_union = typing.get_origin(annotation) in (UnionType, typing.Union)
    return typing.get_args(annotation) if is_union else (annotation,)
