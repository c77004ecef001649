"""Marks a few training files, by which a run recognises its data after the folder has moved.

A mark holds hashes of a file's bytes and of its name below the root, so it reveals neither.
"""

import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ...images.copies import TESTS, size_of
from ...images.decoding.names import file_and_page, relative_name

MARKED_FILES = 16


def mark_files(images: Sequence[str], root: Path) -> list[str]:
    files = _files(images)
    chosen = dict.fromkeys(
        files[n * len(files) // MARKED_FILES] for n in range(MARKED_FILES) if files
    )
    return [
        "-".join([*(_short(test, file) for test in TESTS), _hash_name(file, root)])
        for file in chosen
        if size_of(file)
    ]


def find_marked(marks: Sequence[str], images: Sequence[str]) -> Iterator[str]:
    """The files that have the bytes of a marked one."""
    for file in _files(images) if marks else []:
        start = ""
        for test in TESTS:
            start += f"{_short(test, file)}-"
            if not any(mark.startswith(start) for mark in marks):
                break
        else:
            yield file


def is_marked_folder(marks: Sequence[str], images: Sequence[str], root: Path) -> bool:
    """Whether most of the marked files are there, under the names that decide a split."""
    found = {mark for file in find_marked(marks, images) for mark in mark_files([file], root)}
    return len(found.intersection(marks)) > len(marks) / 2


def _files(images: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(file_and_page(image)[0] for image in images))


def _short(test: Callable[[str], object], file: str) -> str:
    return str(test(file))[:12]


def _hash_name(file: str, root: Path) -> str:
    return f"{zlib.crc32(os.fsencode(relative_name(file, root))):08x}"
