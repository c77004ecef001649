"""Gives each class's share of the pixels, and warns of masks that look misread."""

from collections import Counter
from collections.abc import Iterable

from .class_map import IGNORED, ClassMap
from .masks import Mask
from .summary import Summary


def add_class_shares(summary: Summary, masks: Iterable[Mask], class_map: ClassMap) -> None:
    pixels: Counter[int] = Counter()
    foreground_labels = set()
    for mask in masks:
        labels, counts = mask.facts["labels"], mask.facts["counts"]
        for label, count, number in zip(labels, counts, mask.classes.tolist(), strict=True):
            pixels[number] += count
            if number > 0 and not mask.facts["lossy"]:
                foreground_labels.add(label)
    names = {0: "background"} | {n: f"class {n}" for n in range(1, class_map.classes + 1)}
    names |= {IGNORED: "ignored"} if pixels[IGNORED] else {}
    shares = [f"{name} {100 * pixels[n] / pixels.total():.3g}%" for n, name in names.items()]
    summary.lines.append(f"pixels: {', '.join(shares)}")

    if not any(pixels[number] for number in names if number > 0):
        advice = "Check `class_map` and the files."
        if pixels[IGNORED] and class_map.ignore is not None:
            advice = f"If {class_map.ignore} is the foreground, set data.train.ignore=null."
        summary.warnings.append(f"the inspected masks have no foreground. {advice}")
    elif not pixels[0] and not class_map.rules:
        summary.warnings.append(
            "0, the background, never occurs in the inspected masks. If they number their classes "
            "otherwise, map them. For trimaps: 'data.train.class_map={1: 1, 2: 0, 3: ignore}'"
        )
    elif class_map.classes == 1 and not class_map.rules and {1, 255} <= foreground_labels:
        summary.warnings.append(
            "some masks mark the foreground with 1, and others with 255. If 255 means void, set "
            "data.train.ignore=255. If not, set 'data.train.class_map={0: 0, other: 1}'"
        )
