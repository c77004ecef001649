"""A training sample from 2K PNGs, once each file has been read."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from PIL import Image

from .large_images import COUNT, folder_of_2k_pngs
from .plain_parts import random_window
from .timing import Row, ratio, take_turns


def run() -> Iterator[Row]:
    root = folder_of_2k_pngs()
    images, masks = (sorted((root / name).iterdir()) for name in ("images", "masks"))
    # Each task's dataset, and the files that each of its samples comes from.
    tasks: dict[str, tuple[Any, list[list[Path]]]] = {
        "denoise": (
            import_module("demo.data.denoise").NoisyPictures(str(root / "images")),
            [[image] for image in images],
        ),
        "frames": (
            import_module("demo_frames.data.frames").Clips(str(root / "images")),
            [images[start : start + 5] for start in range(COUNT - 4)],
        ),
        "segment": (
            import_module("demo_segment.data.segment").MaskedPictures(str(root)),
            [list(pair) for pair in zip(images, masks, strict=True)],
        ),
    }
    speedups = [f"{_speedup(dataset, files):.0f}x" for dataset, files in tasks.values()]
    measure = f"Crops of 2K PNGs after the first pass, samples/s: {'; '.join(tasks)}"
    yield Row(measure, "Pillow's open and crop", "; ".join(speedups), "100x")


def _speedup(dataset: Any, files: list[list[Path]]) -> float:
    assert len(dataset) == len(files)
    ours = partial(_seconds_per_sample, dataset.__getitem__, range(len(dataset)), passes=50)
    pillow = partial(_seconds_per_sample, _open_and_crop, files, passes=1)
    ours()  # the first pass decodes the files
    times = take_turns({"ours": ours, "pillow": pillow}, rounds=5)
    return ratio(times["pillow"], times["ours"])


def _open_and_crop(files: list[Path]) -> None:
    for file in files:
        with Image.open(file) as image:
            image.crop(random_window(image))


def _seconds_per_sample(load: Callable, samples: Any, passes: int) -> float:
    start = time.perf_counter()
    for _ in range(passes):
        for sample in samples:
            load(sample)
    return (time.perf_counter() - start) / (passes * len(samples))
