"""Reads a text file that lists images, one at the start of each line."""

import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...failures import InputError, suggest
from ..folders import is_picture

QUOTED = re.compile(r""""((?:[^"]|"")+)"(?=$|[\s,;])|'([^']+)'(?=$|[\s,;])""")
COLUMN = re.compile(r'"[^"]*"|[^\s,;]+')
HEADER = re.compile(r"\W*(?=\w)(image|img|file)?[ _]?(name|path|id)?s?\W?($|[,;\t])", re.IGNORECASE)


@dataclass
class Line:
    place: str  # for messages
    text: str
    name: str  # of the image
    rest: str  # what follows the name
    is_certain: bool  # whether quotes or an extension show where the name ends

    @property
    def columns(self) -> list[str]:
        """The further columns, such as a class or the mask's path, without a closing comment."""
        return [each.strip("\"'") for each in COLUMN.findall(re.split(r"\s#\s", self.rest)[0])]

    @property
    def width(self) -> int:
        """Columns between spaces count singly, since each could be a word of the name."""
        return min(len(self.columns), 1) if re.match(r" *[,;\t]", self.rest) else len(self.columns)


def read_names(
    file: Path, names: Collection[str], suffixes: Sequence[str], folders: list[Path]
) -> dict[str, Line]:
    """The line that lists each image. `names` lie in `folders[0]`, and have no extensions.

    A line may give the path from any of the folders, and leave out the extension and a suffix.
    """
    by_path = {_normal(os.path.join(folders[0], name)): name for name in names}

    def find(text: str) -> str | None:
        paths = map(_normal, paths_meant(text, [*folders, file.parent]))
        stems = (stem for path in paths for stem in _stems(path))
        candidates = (stem + suffix for stem in stems for suffix in suffixes)
        return next((by_path[each] for each in candidates if each in by_path), None)

    def is_comment(after_hash: str) -> bool:
        """Where images have names like `#7`, `#8` is one that is missing."""
        return not after_hash[:1].isalnum() or _parse("", after_hash, find) is not None

    try:
        texts = [text.strip() for text in file.read_text(encoding="utf-8-sig").splitlines()]
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read the list of names {file} as UTF-8 text: {error}.") from None
    names_have_hashes = any(name.startswith("#") for name in names)
    lines: list[Line] = []
    for number, text in enumerate(texts, 1):
        place = f"line {number} of {file}"
        if line := _parse(place, text, find):
            lines.append(line)
        elif text.startswith("#") and (not names_have_hashes or is_comment(text[1:])):
            continue
        elif text.strip(',;\t "') and (lines or not HEADER.match(text)):
            raise InputError(
                f"{place} names {text!r}, which is not among the images. A line starts with an "
                f"image's name. {suggest(text, names, likeness=0.8)}".rstrip()
            )
    if not lines:
        raise InputError(f"{file} lists no image.")
    _refuse_doubtful_columns(lines, names)
    others = set(map(find, lines[0].columns)) - {lines[0].name}
    if len(lines) == 1 and others and None not in others:
        raise InputError(f"{file} has several names on one line: give each its own line.")
    return {line.name: line for line in lines}


def paths_meant(text: str, folders: list[Path]) -> Iterator[str]:
    """What a path in a list can mean. Lists come from Windows too, and some start with a slash."""
    for path in dict.fromkeys([text, text.replace("\\", "/"), text.lstrip("/")]):
        yield from (os.path.join(folder, path) for folder in folders)


def _parse(place: str, text: str, find: Callable[[str], str | None]) -> Line | None:
    """Takes the longest start of the line that names an image."""
    if text and (name := find(text)):
        return Line(place, text, name, "", is_certain=True)
    if quoted := QUOTED.match(text):
        name = find(quoted[2] or quoted[1].replace('""', '"'))
        return Line(place, text, name, text[quoted.end() :], is_certain=True) if name else None
    for gap in reversed(list(re.finditer(r"[ \t]*[,;]|[ \t]+", text))):
        start, rest = text[: gap.start()], text[gap.start() :]
        # In `cat 3,1` and `cat 3.png`, the space belongs to the name.
        after = rest.split(" # ")[0]
        ends_later = re.search(r"[,;\t]", after) or any(map(is_picture, after.split()))
        is_inside_name = not gap[0].strip(" ") and ends_later and not is_picture(start)
        if start and not is_inside_name and (name := find(start)):
            return Line(place, text, name, rest, is_certain=is_picture(start))
    return None


def _refuse_doubtful_columns(lines: list[Line], names: Collection[str]) -> None:
    """`cat 3` is `cat` with a class, or an image that is missing.

    It is taken for the first only if no line has fewer columns, and no image is called `cat ...`.
    """
    narrowest = min(line.width for line in lines)
    beginnings = {name[: gap.end()] for name in names for gap in re.finditer(r"[ ,;]", name)}
    for line in lines:
        has_namesake = line.name + line.rest[:1] in beginnings
        if not line.is_certain and line.columns and (line.width > narrowest or has_namesake):
            raise InputError(
                f"{line.place} names {line.text!r}, which is not among the images. If it means "
                f"{line.name!r} and further columns, put that name in quotes."
            )


def _stems(path: str) -> list[str]:
    return [os.path.splitext(path)[0], path] if is_picture(path) else [path]


def _normal(path: str) -> str:
    return unicodedata.normalize("NFC", os.path.abspath(path))
