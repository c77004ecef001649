"""Separates a folder's frames, such as a_1, a_2, b_1 and b_2, into one series for each video."""

import os
import re
import statistics

NUMBER = re.compile(r"(\d+)")
DECIMAL = re.compile(r"(\d+(?:\.\d+)?)")
CHANNEL = re.compile(r"(?<![a-z])(c|ch|channel|w|z)_?$")  # as in t007_c2, where 2 is no time

Series = dict[str, list[str]]  # the frames in order, by their name with * for the counter


def find_series(frames: list[str], shortest: int) -> Series:
    """`frames` are in natural order. A series of under `shortest` frames counts as implausible."""
    stems = {frame: os.path.splitext(os.path.basename(frame))[0].lower() for frame in frames}
    if len(set(stems.values())) < len(frames):  # 0.jpg beside 0.png
        stems = {frame: os.path.basename(frame).lower() for frame in frames}
    pattern = DECIMAL if _has_decimals(list(stems.values())) else NUMBER
    # A name's parts are words at even positions, and numbers at odd ones.
    by_words: dict[tuple[str, ...], dict[str, list[str]]] = {}
    for frame, stem in stems.items():
        parts = pattern.split(stem)
        by_words.setdefault(tuple(parts[::2]), {})[frame] = parts
    if len(by_words) > len(frames) / 2:  # the names follow no pattern
        return {"*": frames}
    series: Series = {}
    for names in by_words.values():
        series |= _split_by_numbers(names, shortest)
    return series


def _split_by_numbers(names: dict[str, list[str]], shortest: int) -> Series:
    """The last number that varies counts the frames, and any others tell videos apart."""
    parts = next(iter(names.values()))
    numbers = range(1, len(parts), 2)
    varying = [at for at in numbers if len({each[at] for each in names.values()}) > 1]
    counters = [at for at in varying if not CHANNEL.search(parts[at - 1])] or varying
    series = _group(names, counters[-1:])
    is_short = statistics.median(map(len, series.values())) < shortest
    if is_short and counters and not parts[counters[0] - 1][-1:].isalpha():
        return _group(names, counters)  # together they are a time of day, such as 12-07-45
    return series


def _group(names: dict[str, list[str]], counters: list[int]) -> Series:
    series: Series = {}
    for frame in sorted(names, key=lambda frame: [float(names[frame][at]) for at in counters]):
        name = "".join("*" if at in counters else part for at, part in enumerate(names[frame]))
        series.setdefault(name, []).append(frame)
    return series


def _has_decimals(stems: list[str]) -> bool:
    """Whether a dot is a decimal point, as in 0.25 or a Unix time, and not as in shot1.0007."""
    found = [match for stem in stems for match in re.findall(r"(\d+)\.(\d+)", stem)[-1:]]
    if any(len(whole) >= 9 for whole, _ in found):
        return True
    fractions = {fraction for _, fraction in found}
    counts_from_one = {str(number) for number in range(1, 11)} <= fractions
    return len(set(map(len, fractions))) > 1 and not counts_from_one
