"""Gives each class's share of the pixels, and refuses a set of masks that looks misread."""

from collections import Counter
from collections.abc import Iterable, Sequence

from ..pictures import ValueRange, load_pixels
from ..run_rules import refuse
from .class_map import FOR_TRIMAPS, IGNORED, ClassMap, as_override
from .pairs import Layout
from .reading import Mask, align, load_mask, may_be_turned

WHITE = 0xFFFFFF


def describe_class_shares(masks: Iterable[Mask], class_map: ClassMap) -> str:
    pixels, _ = _count(masks)
    names = {0: "background"} | {n: f"class {n}" for n in range(1, class_map.classes + 1)}
    names |= {IGNORED: "ignored"} if pixels[IGNORED] else {}
    shares = [f"{name} {100 * pixels[n] / pixels.total():.3g}%" for n, name in names.items()]
    return f"pixels: {', '.join(shares)}"


def check_masks(
    pairs: Sequence[tuple[str, str]],
    class_map: ClassMap,
    layout: Layout,
    value_range: ValueRange,
    is_training: bool,
) -> None:
    """Reads every mask: a doubtful one must not end a run, and a sample of sparse ones is empty."""
    for image, mask in pairs:
        if layout.turn_masks is None and may_be_turned(image):
            align(load_mask(mask, class_map), load_pixels(image, value_range), (image, mask), None)
    _check_classes((load_mask(mask, class_map) for _, mask in pairs), class_map, is_training)


def _check_classes(masks: Iterable[Mask], class_map: ClassMap, is_training: bool) -> None:
    """Only a training set must have a foreground and a background."""
    pixels, foreground_labels = _count(masks)
    expected = class_map.mapped_to
    if is_training and max(pixels) <= 0 < max(expected, default=0):
        advice = "Check the files and class_map."
        if pixels[IGNORED] and class_map.ignore is not None:
            advice = f"If {class_map.ignore} is the foreground, set data.train.ignore=null."
        refuse(
            "no foreground",
            f"the masks have no foreground. {advice} To train on the background alone, set "
            + as_override("0: 0, other: 0"),
        )
    # With several classes, a class_map may name a background that these masks happen to lack.
    needs_background = not class_map.is_given or expected == {0, 1}
    if is_training and needs_background and not pixels[0]:
        numbered = ", ".join(f"{n}: {n}" for n in range(1, class_map.classes + 1))
        numbered = "0: 1, other: 1" if class_map.classes == 1 else numbered
        refuse(
            "no background",
            f"0, the background, never occurs in the masks. {FOR_TRIMAPS} "
            f"If they have no background, set {as_override(numbered)}",
        )
    if class_map.classes == 1 and not class_map.is_given and {1, 255} <= foreground_labels:
        refuse(
            "1 and 255",
            "some masks mark the foreground with 1, and others with 255. If 255 means void, set "
            f"data.train.ignore=255. If not, set {as_override('0: 0, other: 1')}",
        )


def _count(masks: Iterable[Mask]) -> tuple[Counter[int], set[int]]:
    """The pixels of each class, and the exact labels that count as foreground."""
    pixels: Counter[int] = Counter()
    foreground_labels = set()
    for mask in masks:
        columns = [mask.facts[name] for name in ("labels", "colours", "counts")]
        for label, colour, count, number in zip(*columns, mask.classes.tolist(), strict=True):
            pixels[number] += count
            is_one_bit_white = label == 1 and colour == WHITE
            if number > 0 and not mask.facts["lossy"] and not is_one_bit_white:
                foreground_labels.add(label)
    return pixels, foreground_labels
