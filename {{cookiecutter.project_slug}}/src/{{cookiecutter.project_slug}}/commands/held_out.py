"""Warns where the scores would not be of the held-out data that the user has in mind."""

from pathlib import Path
from typing import Any

from ..config import Config

# Arguments in which two datasets can differ, and still read the same files.
AUGMENTATION = {"augment", "crop", "min_samples", "noise", "transform"}


def validation_set_warnings(config: Config) -> list[str]:
    train, val = config.data.train, config.data.val
    if config.trainer.overfit_batches or not (train.get("root") and val.get("root")):
        return []
    if _is_part_of(val, train):
        return [
            f"data.val.root={val['root']} is part of data.train.root, so the scores are of data "
            "that the network has trained on. Keep the validation files in a separate folder."
        ]
    samples = _root(val).parent
    shipped = samples.name == "samples" and (samples / "SOURCES.md").exists()
    if shipped and not _root(train).is_relative_to(samples):
        return [
            f"data.val.root is still {val['root']}, so the scores are of the shipped samples. "
            "Set it to a folder of your own."
        ]
    return []


def test_set_warnings(config: Config) -> list[str]:
    return [
        f"data.test reads the files of data.{split}. Give data.test.root its own folder."
        for split in ("train", "val")
        if config.data.test and _is_part_of(config.data.test, getattr(config.data, split))
    ]


def _is_part_of(part: dict[str, Any], whole: dict[str, Any]) -> bool:
    differing = {name for name in part | whole if part.get(name) != whole.get(name)}
    return differing - {"root"} <= AUGMENTATION and _root(part).is_relative_to(_root(whole))


def _root(block: dict[str, Any]) -> Path:
    return Path(str(block.get("root"))).expanduser().resolve()
