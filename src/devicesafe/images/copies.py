"""Finds files with the same bytes: copies and links. Only files of equal size are read."""

import hashlib
import io
import os
from collections.abc import Callable, Hashable, Iterable, Sequence

from ..failures import InputError
from .decoding.names import file_and_page

GLANCE_BYTES = 16_384


def shared_images(images: Sequence[str], others: Sequence[str]) -> dict[str, str]:
    """Maps each of `images` that is among `others`, or is a copy of one, to that one."""
    ours, theirs = ({image: file_and_page(image) for image in each} for each in (images, others))
    their_files = {file for file, _ in theirs.values()}
    sizes = set(map(size_of, their_files))
    original = originals(their_files | {f for f, _ in ours.values() if size_of(f) in sizes})
    by_content = {(original[file], page): other for other, (file, page) in theirs.items()}
    contents = {image: (original.get(file, file), page) for image, (file, page) in ours.items()}
    return {image: by_content[key] for image, key in contents.items() if key in by_content}


def originals(files: Iterable[str]) -> dict[str, str]:
    """Maps each file to the first, by name, of those that have its bytes."""
    original = {file: file for file in sorted(files)}
    groups = [list(original)]
    for key in TESTS:
        groups = [alike for group in groups for alike in _alike(group, key)]
    return original | {file: group[0] for group in groups for file in group}


def size_of(file: str) -> int:
    """0 for a missing file, which the reader will report."""
    try:
        return os.path.getsize(file)
    except OSError:
        return 0


def _opened(file: str) -> io.BufferedReader:
    try:
        return open(file, "rb")
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}.") from None


def _digest(file: str) -> str:
    with _opened(file) as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _glance(file: str) -> str:
    """Tells most uncompressed images apart, whose sizes are all equal."""
    with _opened(file) as stream:
        stream.seek(size_of(file) // 2)
        return hashlib.sha256(stream.read(GLANCE_BYTES)).hexdigest()


TESTS = (size_of, _glance, _digest)  # each costs more than the last, and is needed for fewer files


def _alike(files: list[str], key: Callable[[str], Hashable]) -> list[list[str]]:
    """The groups of two or more files that have the same key. Empty files are in none."""
    groups: dict[Hashable, list[str]] = {}
    for file in files:
        groups.setdefault(key(file), []).append(file)
    return [group for value, group in groups.items() if value and len(group) > 1]
