"""Gives each label in a mask file its class: by the user's `class_map`, or as it stands."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...failures import InputError
from .. import run_rules

IGNORED = -1
JPEG_ERROR = 32  # how far a lossy file may move a value inside a region
FOR_TRIMAPS = "For trimaps, set 'data.train.class_map={1: 1, 2: 0, 3: ignore}'."


class ClassMap:
    """Maps labels to 0 for the background, 1 to `classes`, or IGNORED.

    A key of `rules` is a value (3), a range (128-255), a colour ("#ff0000"), "transparent" or
    "other". It maps to a class or to "ignore". `transparent: colour` disregards transparency.
    """

    def __init__(self, classes: int, ignore: int | None, rules: Mapping[Any, Any] | None) -> None:
        if not 1 <= classes <= 255:
            raise InputError(f"classes must be from 1 to 255, not {classes}.")
        self.classes, self.ignore = classes, ignore
        parsed = {str(key): self._parse_class(key, to) for key, to in (rules or {}).items()}
        self.other, self.transparent = parsed.pop("other", None), parsed.pop("transparent", None)
        self.rules: dict[str, int] = parsed
        self.keys = [_parse_key(key) for key in self.rules]
        if self.other is not None and not self.rules and self.transparent in (None, "colour"):
            raise InputError("class_map needs a key beside `other`, such as {0: 0, other: 1}.")

    @property
    def is_given(self) -> bool:
        """Whether the user has said what the labels mean."""
        return bool(self.rules) or self.other is not None

    @property
    def mapped_to(self) -> set[int]:
        """The classes that the masks are expected to hold."""
        if not self.is_given:
            return set(range(self.classes + 1))
        return {*self.rules.values(), self.other, self.transparent} - {None, "colour", IGNORED}

    def classes_of(self, path: str, facts: dict[str, Any]) -> np.ndarray:
        """The class of each of the mask's `facts["labels"]`."""
        labels = np.array(facts["labels"])
        as_colour = 0x010101 if facts["in_colour"] else 1  # so that 255 is white
        ignored = labels == (None if self.ignore is None else self.ignore * as_colour)
        if self.rules:
            found = self._apply_rules(path, facts, ignored)
        elif self.other is not None:
            found = np.full(len(labels), self.other)
        else:
            found = self._without_rules(path, facts, labels, set(labels[~ignored].tolist()))
        return np.where(ignored, IGNORED, found).astype(np.int64)

    def _without_rules(
        self, path: str, facts: dict[str, Any], labels: np.ndarray, used: set[int]
    ) -> np.ndarray:
        if facts["in_colour"]:
            colours = _main_colours(facts, used)
            if self.classes == 1 and len(colours) == 2:  # one colour on black
                rules = {f"#{colour:06x}": number for number, colour in enumerate(colours)}
                return ClassMap(1, self.ignore, rules).classes_of(path, facts)
            example = ", ".join(f'"#{colour:06x}": {n}' for n, colour in enumerate(colours))
            raise InputError(f"{path} is in colour. Give each its class: {as_override(example)}")
        if self.classes == 1 and (used <= {0, 255} or used <= {0, 65535}):  # black and white
            return labels != 0
        if not (wrong := used - set(range(self.classes + 1))):
            return labels
        if facts["lossy"] and self.classes == 1 and self.ignore is None and max(used) > JPEG_ERROR:
            return ClassMap(1, None, {0: 0, 255: 1}).classes_of(path, facts)
        if facts["lossy"]:
            raise InputError(
                f"{path} is a JPEG or the like, which blurs class numbers: save masks as PNG. "
                "If its greys lie far apart, give each its class: "
                + as_override("0: 0, 128: 1, 255: 2")
            )
        if len(used) > 4 and max(used) in range(250, 256) and used & set(range(240, 250)):
            advice = "It looks like blurred black and white, so threshold it: "
            advice += as_override("0-127: 0, 128-255: 1")
        elif used == {1, 2, 3}:
            advice = f"Raise `classes`, or give each value its class. {FOR_TRIMAPS}"
        else:
            advice = "Raise `classes`, name the value as `ignore`, or give each value its class. "
            advice += f"For instance masks: {as_override('0: 0, other: 1')}"
        problem = f"{path} holds the value {max(wrong)}, but the classes are 0 to {self.classes}."
        raise InputError(f"{problem} {advice}")

    def _apply_rules(self, path: str, facts: dict[str, Any], ignored: np.ndarray) -> np.ndarray:
        """Each label takes the first rule that it matches. In a lossy file, the nearest."""
        distances = _distances(facts, np.array(self.keys))
        found = np.array(list(self.rules.values()))[distances.argmin(axis=1)]
        unmatched = (distances.min(axis=1) > JPEG_ERROR * facts["lossy"]) & ~ignored
        if self.other is not None:
            return np.where(unmatched, self.other, found)
        if not unmatched.any():
            return found
        counts = np.array(facts["counts"])
        commonest = (counts * unmatched).argmax()
        label = facts["labels"][commonest]
        name = f'the colour "#{label:06x}"' if facts["in_colour"] else f"the value {label}"
        if not facts["lossy"] or np.isinf(distances[commonest]).all():
            raise InputError(f"{path} holds {name}, which class_map lacks. Add it, or `other`.")
        if counts[commonest] > counts.sum() / 200:  # more than the blur along borders
            key = f'"#{label:06x}"' if facts["in_colour"] else label
            rules = {f'"{k}"' if "#" in k else k: to for k, to in self.rules.items()} | {
                key: "ignore"
            }
            example = ", ".join(f"{k}: {to}" for k, to in rules.items())
            run_rules.refuse(
                "region",
                f"{path} has a region of {name}, which is far from every class. Give it a class, "
                f"or ignore it: {as_override(example)}",
            )
        return found

    def _parse_class(self, key: Any, value: Any) -> Any:
        if key == "transparent" and value in ("colour", "color"):
            return "colour"
        if value in ("ignore", IGNORED):
            return IGNORED
        if type(value) is not int or not 0 <= value <= self.classes:
            raise InputError(
                f"class_map maps {key} to {value}, but the classes are 0 to {self.classes}, "
                "or `ignore`. Raise `classes` if there are more."
            )
        return value


def _parse_key(key: str) -> tuple[bool, int, int]:
    """Whether a key is a colour, and the lowest and highest label that it matches."""
    if re.fullmatch(r"#[0-9a-fA-F]{6}", key):
        return True, int(key[1:], 16), int(key[1:], 16)
    match = re.fullmatch(r"(-?\d+)(?: ?- ?(\d+))?", key)
    if match and int(match[1]) <= int(match[2] or match[1]):
        return False, int(match[1]), int(match[2] or match[1])
    raise InputError(
        f"class_map cannot have the key {key}. "
        'Give a value (3), a range (1-9), a colour ("#ff0000"), transparent or other.'
    )


def _main_colours(facts: dict[str, Any], used: set[int]) -> list[int]:
    """Black, and then up to five common colours. In a lossy file, without blurred variants."""
    labels, counts = np.array(facts["labels"]), np.array(facts["counts"])
    channels, left = _channels(labels), np.isin(labels, list(used))
    colours, largest = [0], 0
    left &= np.linalg.norm(channels, axis=1) > 2 * JPEG_ERROR * facts["lossy"]
    while left.any() and len(colours) <= 5:
        commonest = (counts * left).argmax()
        apart = np.linalg.norm(channels - channels[commonest], axis=1)
        alike = left & (apart <= 2 * JPEG_ERROR * facts["lossy"])
        largest = max(largest, pixels := counts[alike].sum())
        if facts["lossy"] and pixels < largest / 10:
            break
        colours.append(int(labels[commonest]))
        left &= ~alike
    return colours


def _channels(colours: np.ndarray) -> np.ndarray:
    return colours[..., None] >> np.array([16, 8, 0]) & 255


def _distances(facts: dict[str, Any], keys: np.ndarray) -> np.ndarray:
    """[labels, keys]: how far each label is from each key. 0 is a match."""
    is_colour, lowest, highest = keys.T
    labels = np.array(facts["labels"])[:, None]
    values = keys[is_colour == 0, 1:].tolist()
    if facts["colours"][-1] == 0xFFFFFF and labels.max() == 1 and [1, 1] not in values:
        # Optimisers save black and white with one bit. A key that covers 255 still means white.
        labels = labels * (255 if any(low <= 255 <= high for low, high in values) else 1)
    by_value = np.maximum(lowest - labels, labels - highest).clip(min=0)
    if not (is_colour.any() or facts["in_colour"]):
        return by_value
    colours = _channels(np.array(facts["colours"]))[:, None]
    by_colour = np.linalg.norm(colours - _channels(lowest), axis=2)
    if facts["in_colour"]:  # of the values, only 0 has an evident colour
        return np.where(is_colour | (highest == 0), by_colour, np.inf)
    return np.where(is_colour, by_colour, by_value)


def as_override(rules: str) -> str:
    return f"'data.train.class_map={{{rules}}}'"
