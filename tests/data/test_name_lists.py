"""A list of names selects the files that it means, or the message gives the cause."""

from pathlib import Path

import pytest

from devicesafe.images.masks.pairs import Layout, find_pairs

NAMES = ["cat", "dog", "dog 2", "bird", "#7", "sub/x", "a,b", "caf\u00e9", "v1.0", "my own", "name"]


@pytest.fixture
def select(tmp_path):
    for name in NAMES:
        for folder in ("images", "masks", "other_masks"):
            (file := tmp_path / folder / f"{name}.png").parent.mkdir(parents=True, exist_ok=True)
            file.touch()

    def select(text):
        (tmp_path / "list.txt").write_text(text.replace("ROOT", str(tmp_path)), "utf-8")
        pairs = find_pairs(tmp_path, Layout(), "list.txt")
        images = [Path(image).relative_to(tmp_path / "images") for image, _ in pairs]
        return {image.as_posix().removesuffix(".png") for image in images}

    return select


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("#7\ncat", {"#7", "cat"}),
        ("# chosen\n#\n#dog\ncat  # the best", {"cat"}),
        ("dog 2\ncat", {"dog 2", "cat"}),
        ("cat 3 1\nbird 4 -1\nmy own 5 1", {"cat", "bird", "my own"}),
        ("images/dog.png masks/dog.png", {"dog"}),
        ("/images/dog.png /masks/dog.png", {"dog"}),
        ("images/my own.png\tmasks/my own.png", {"my own"}),
        ("dog.png,1\ncat", {"dog", "cat"}),
        ("dog;1\ndog 2 ; 0\n;;", {"dog", "dog 2"}),
        ("image_id,label\ndog,1\ncat,a big one", {"dog", "cat"}),
        ('"File name"\ndog', {"dog"}),
        ("name\ndog", {"name", "dog"}),
        ("sub\\x", {"sub/x"}),
        (".\\images\\sub\\x.png", {"sub/x"}),
        ("./dog.png\nROOT/images/cat.png", {"dog", "cat"}),
        ('"dog"\n\'cat\'\n"a,b",1\n"dog" 3', {"dog", "cat", "a,b"}),
        ("a,b\nv1.0\ncafe\u0301", {"a,b", "v1.0", "caf\u00e9"}),
    ],
)
def test_the_right_files(select, text, expected):
    assert select(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bird\ncat 3", "line 2 .* 'cat 3', which is not among"),
        ("dog 3", "'dog 3', which is not among .* in quotes"),
        ("bird 1\ncat 3 1", "'cat 3 1', which is not among"),
        ("cat 3,1", "'cat 3,1', which is not among"),
        ("cat 3.png", "'cat 3.png', which is not among"),
        ("cat\n#8", "'#8', which is not among"),
        ("birds\ncat", "line 1 .* Did you mean bird?"),
        ("cat,dog,bird", "several names on one line"),
        ("images/dog.png other_masks/dog.png", "pairs .* with .*other_masks.* Set masks"),
        ("# none", "lists no image"),
    ],
)
def test_the_cause(select, text, message):
    with pytest.raises(ValueError, match=message):
        select(text)
