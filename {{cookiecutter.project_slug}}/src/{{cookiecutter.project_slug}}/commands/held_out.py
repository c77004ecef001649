"""Warns where the scores would not be of the held-out data that the user has in mind."""

import functools
import hashlib
import os
import time
from collections.abc import Sequence

from ..config import Config
from ..config.datasets import is_part_of, is_split, reads_shipped_samples

Image = tuple[str, int]  # a file, and a page or frame in it
MAX_SECONDS = 3  # for comparing files, so that a large dataset does not delay the start


def validation_set_warnings(
    config: Config, train_images: Sequence[Image] = (), val_images: Sequence[Image] = ()
) -> list[str]:
    train, val = config.data.train, config.data.val
    if config.trainer.overfit_batches:
        return []
    if train.get("root") and val.get("root") and not config.data.val_share:
        if is_part_of(val, train):
            return [
                f"data.val.root={val['root']} is part of data.train.root, so the scores are of "
                "data that the network has trained on. Keep the validation files in a separate "
                "folder, or hold a share out with data.val_share=0.1."
            ]
        if reads_shipped_samples(val) and not reads_shipped_samples(train):
            return [
                f"data.val.root is still {val['root']}, so the scores are of the shipped samples. "
                "Set it to a folder of your own, or hold a share out with data.val_share=0.1."
            ]
    if shared := _shared_images(train_images, val_images):
        val_file, train_file = next(iter(shared.items()))
        return [
            f"at least {len(shared)} validation file(s) are also trained on, which flatters the "
            f"scores. For example, {val_file} is the same as {train_file}."
        ]
    return []


def evaluation_warnings(config: Config, split: str) -> list[str]:
    data = config.data
    if split == "test":
        return [
            f"data.test reads the files of data.{other}. Give data.test.root its own folder."
            for other in ("train", "val")
            if data.test and is_part_of(data.test, getattr(data, other))
        ]
    if data.val_share and not is_split(data, "val"):
        return [
            f"all of {data.val['root']} is scored. If it is the training folder, moved, set "
            "data.train.root to it too, so that data.val_share applies."
        ]
    return []


def _shared_images(train: Sequence[Image], val: Sequence[Image]) -> dict[str, str]:
    """Maps validation files to training files with the same bytes: links and copies.

    Only files of equal size are read.
    """
    deadline = time.monotonic() + MAX_SECONDS
    size_of, digest_of = functools.cache(os.path.getsize), functools.cache(_digest)
    val_by_size: dict[tuple[int, int], list[str]] = {}
    for file, page in val:
        val_by_size.setdefault((size_of(file), page), []).append(file)

    val_by_digest: dict[tuple[bytes, int], str] = {}
    val_set = set(val)
    shared = {file: file for file, page in train if (file, page) in val_set}
    for file, page in train:
        if time.monotonic() > deadline:
            break
        if (candidates := val_by_size.get((size_of(file), page))) is not None:
            while candidates and time.monotonic() < deadline:
                val_by_digest[digest_of(candidates[-1]), page] = candidates[-1]
                candidates.pop()
            if twin := val_by_digest.get((digest_of(file), page)):
                shared.setdefault(twin, file)
    return shared


def _digest(file: str) -> bytes:
    """Reads at most 64 MB, since a stack or a video can be huge."""
    with open(file, "rb") as stream:
        return hashlib.blake2b(stream.read(64_000_000)).digest()
