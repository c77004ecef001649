"""Masks give the right classes, or a message whose remedy works."""

import re

import numpy as np
import pytest
import yaml
from PIL import Image

from demo_segment.data.segment import MaskedPictures
from image_files import BLOB, PHOTO, RIM, WHITE_BLOB, exif, save, save_pair
from rendering import own_config

BLACK = np.zeros_like(WHITE_BLOB)
WHITE_RGB = np.dstack([WHITE_BLOB] * 3)
TRIMAP = np.select([BLOB, RIM], [1, 3], 2).astype(np.uint8)
IGNORED_RIM = np.select([BLOB, RIM], [1, -1], 0)
TWO_CLASSES = np.select([BLOB, RIM], [1, 2], 0)
COLOURS = np.uint8([[0, 0, 0], [200, 0, 0], [0, 0, 200]])


def dataset(root, **arguments):
    return MaskedPictures(root, crop=None, augment=False, **arguments)


def classes(root, **arguments):
    _image, (mask, _distances, _existence) = dataset(root, **arguments)[0]
    return mask.numpy()


def refusal_of(root, **arguments):
    """What `train` says before its first step."""
    with pytest.raises(ValueError, match=r"data\.train\.") as refusal:
        dataset(root, **arguments).check_files(is_training=True)
    return str(refusal.value)


def choices(text):
    return [yaml.safe_load(found) for found in re.findall(r"class_map=(\{.*?\})'", text)]


def advised_map(refusal):
    return choices(str(refusal))[0]


def accepted(root, **arguments):
    dataset(root, **arguments).check_files(is_training=True)
    return classes(root, **arguments)


def palette(indices, colours):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(colours)
    return image


FOREGROUNDS = {
    "boolean.tif": (BLOB, {}),
    "boolean by Pillow.tif": (Image.fromarray(BLOB), {}),
    "int64.tif": (BLOB.astype(np.int64), {}),
    "float.tif": (BLOB.astype(np.float32), {}),
    "16-bit.png": (BLOB.astype(np.uint16) * 65535, {}),
    "black with alpha.png": (np.dstack([BLACK] * 3 + [WHITE_BLOB]), {}),
    "white with alpha.png": (np.dstack([~BLACK] * 3 + [WHITE_BLOB]), {}),
    "grey with alpha.png": (np.dstack([BLACK, WHITE_BLOB]), {}),
    "red on transparent.png": (np.dstack([WHITE_BLOB, BLACK, BLACK, WHITE_BLOB]), {}),
    "white first in the palette.png": (Image.fromarray(WHITE_RGB).quantize(2), {}),
    "red first in the palette.png": (Image.fromarray(COLOURS[BLOB * 1]).quantize(2), {}),
    "transparent palette entry.png": (palette(~BLOB, [200, 0, 0, 9, 9, 200]), {"transparency": 1}),
    "black on a transparent entry.png": (palette(~BLOB, [0] * 6), {"transparency": 1}),
    "red on black.jpg": (COLOURS[BLOB * 1], {"quality": 95, "subsampling": 0}),
    "grey.jpg": (WHITE_BLOB, {"quality": 90}),
    "colour.jpg": (WHITE_RGB, {"quality": 90}),
    "black and white.gif": (WHITE_BLOB, {}),
}


@pytest.mark.parametrize("name", FOREGROUNDS)
def test_one_class_needs_no_setting(tmp_path, name):
    values, options = FOREGROUNDS[name]
    save_pair(tmp_path, values, f"a.{name.rpartition('.')[2]}", **options)
    assert np.array_equal(accepted(tmp_path), BLOB)


@pytest.mark.parametrize(
    ("values", "class_map", "expected"),
    [
        (TRIMAP, {1: 1, 2: 0, 3: "ignore"}, IGNORED_RIM),
        (TRIMAP, {"1": 1, "3": 2, "other": 0}, TWO_CLASSES),
        (np.uint16([0, 700, 9])[TWO_CLASSES], {0: 0, "other": 1}, BLOB | RIM),
        (np.uint8([0, 30, 40])[TWO_CLASSES], {"0-9": 0, "10-35": 1, "36-255": 2}, TWO_CLASSES),
        (COLOURS[TWO_CLASSES], {"#000000": 0, "#C80000": 1, "#0000c8": 2}, TWO_CLASSES),
    ],
    ids=["trimap", "other", "instances", "ranges", "colours"],
)
def test_class_map(tmp_path, values, class_map, expected):
    save_pair(tmp_path, values)
    assert np.array_equal(classes(tmp_path, classes=2, class_map=class_map), expected)


def test_colours_also_match_a_palette_and_a_jpeg(tmp_path):
    arguments = {"classes": 2, "class_map": {"#000000": 0, "#c80000": 1, "#0000c8": 2}}
    image = Image.fromarray(COLOURS[TWO_CLASSES])
    save_pair(tmp_path / "palette", image.quantize(3))
    save_pair(tmp_path / "jpeg", image, "a.jpg", quality=95, subsampling=0)
    assert np.array_equal(classes(tmp_path / "palette", **arguments), TWO_CLASSES)
    assert np.array_equal(classes(tmp_path / "jpeg", **arguments), TWO_CLASSES)


@pytest.mark.parametrize("class_map", [{"0-127": 0, "128-255": 1}, {"#000000": 0, "#ffffff": 1}])
@pytest.mark.parametrize("image", [Image.fromarray(BLOB), palette(BLOB, [0] * 3 + [255] * 3)])
def test_a_class_map_for_black_and_white_fits_one_bit_files(tmp_path, image, class_map):
    save_pair(tmp_path, image)
    assert np.array_equal(classes(tmp_path, class_map=class_map), BLOB)


def test_a_renumbered_palette(tmp_path):
    save_pair(tmp_path / "grey", palette(2 - TWO_CLASSES, [254] * 3 + [127] * 3 + [0] * 3))
    found = classes(tmp_path / "grey", classes=2, class_map={0: 0, 127: 1, 254: 2})
    assert np.array_equal(found, TWO_CLASSES)
    save_pair(tmp_path / "colour", palette(2 - TWO_CLASSES, COLOURS[::-1].flatten().tolist()))
    by_colour, by_index = choices(refusal_of(tmp_path / "colour", classes=2))
    found = accepted(tmp_path / "colour", classes=2, class_map=by_colour)
    assert np.array_equal(found, np.array([0, 2, 1])[TWO_CLASSES])
    found = accepted(tmp_path / "colour", classes=2, class_map=by_index)
    assert np.array_equal(found, 2 - TWO_CLASSES)


def test_transparency_and_colours_that_disagree(tmp_path):
    save_pair(tmp_path, np.dstack([RIM.astype(np.uint8) * 255] * 3 + [WHITE_BLOB]))
    by_alpha, by_colour = choices(refusal_of(tmp_path))
    assert np.array_equal(accepted(tmp_path, class_map=by_alpha), BLOB)
    assert np.array_equal(accepted(tmp_path, class_map=by_colour), RIM)
    assert np.array_equal(classes(tmp_path, class_map={"transparent": "ignore"}), BLOB - 1)
    save_pair(tmp_path, np.dstack([WHITE_RGB, BLACK]))
    assert not classes(tmp_path, class_map=by_alpha).any()


def test_a_region_of_a_jpeg_that_fits_no_class(tmp_path):
    save_pair(tmp_path, np.uint8([0, 255, 128])[TWO_CLASSES], "a.jpg", quality=100)
    found = accepted(tmp_path, class_map=advised_map(refusal_of(tmp_path)))
    assert np.array_equal(found, IGNORED_RIM)


def test_ignore_255_is_white_in_a_colour_mask(tmp_path):
    save_pair(tmp_path, np.uint8([[0, 0, 0], [200, 0, 0], [255] * 3])[TWO_CLASSES])
    assert np.array_equal(classes(tmp_path, ignore=255), IGNORED_RIM)


def test_a_colour_jpeg_gets_advice_that_works(tmp_path):
    save_pair(tmp_path, COLOURS[TWO_CLASSES], "a.jpg", quality=95, subsampling=0)
    with pytest.raises(ValueError, match="is in colour") as refusal:
        classes(tmp_path, classes=2)
    found = classes(tmp_path, classes=2, class_map=advised_map(refusal.value))
    swapped = np.array([0, 2, 1])[TWO_CLASSES]  # the advice cannot know which colour is class 1
    assert np.array_equal(found, TWO_CLASSES) or np.array_equal(found, swapped)


def test_a_jpeg_mask_that_was_saved_as_png_gets_advice_that_works(tmp_path):
    save_pair(tmp_path, Image.open(save(tmp_path / "a.jpg", WHITE_BLOB, quality=95)))
    with pytest.raises(ValueError, match="threshold it") as refusal:
        classes(tmp_path)
    assert np.array_equal(classes(tmp_path, class_map=advised_map(refusal.value)), BLOB)


@pytest.mark.parametrize(
    ("values", "count", "expected"),
    [
        (np.uint8([0, 5, 6])[TWO_CLASSES], 1, BLOB | RIM),
        (COLOURS[TWO_CLASSES], 2, TWO_CLASSES),
    ],
    ids=["instances", "colours"],
)
def test_unknown_labels_get_advice_that_works(tmp_path, values, count, expected):
    save_pair(tmp_path, values)
    with pytest.raises(ValueError, match=r"masks.a\.png") as refusal:
        classes(tmp_path, classes=count)
    found = classes(tmp_path, classes=count, class_map=advised_map(refusal.value))
    assert np.array_equal(found, expected)


@pytest.mark.parametrize("count", [1, 3])
def test_a_trimap_gets_advice_that_works(tmp_path, count):
    save_pair(tmp_path, TRIMAP)
    as_trimap, *as_numbered = choices(refusal_of(tmp_path, classes=count))
    assert np.array_equal(accepted(tmp_path, classes=count, class_map=as_trimap), IGNORED_RIM)
    for class_map in as_numbered:
        assert np.array_equal(accepted(tmp_path, classes=count, class_map=class_map), TRIMAP)


def test_masks_without_foreground(tmp_path):
    save_pair(tmp_path, WHITE_BLOB)
    assert "If 255 is the foreground, set data.train.ignore=null" in refusal_of(
        tmp_path, ignore=255
    )
    text = refusal_of(tmp_path, class_map={1: 1, "other": 0})
    assert not accepted(tmp_path, class_map=advised_map(text)).any()


def test_every_mask_counts(tmp_path):
    def save_tiny(name, value):
        save(tmp_path / f"images/{name}.png", PHOTO[:1, :2])
        save(tmp_path / f"masks/{name}.png", np.uint8([[0, value]]))

    for number in range(400):
        save_tiny(number, 0)
    dataset(tmp_path).check_files(is_training=False)
    save_tiny(0, 1)
    accepted(tmp_path)
    save_tiny(1, 255)
    assert "some masks mark the foreground with 1" in refusal_of(tmp_path)


def test_a_mask_with_only_void_pixels_is_not_taken_for_foreground_silently(tmp_path):
    save_pair(tmp_path, RIM.astype(np.uint8) * 255)
    save_pair(tmp_path, BLOB.astype(np.uint8), "b.png", "b.png")
    assert "If 255 means void, set data.train.ignore=255" in (text := refusal_of(tmp_path))
    assert np.array_equal(accepted(tmp_path, class_map=advised_map(text)), RIM)

    save_pair(tmp_path, IGNORED_RIM.astype(np.uint8), "b.png", "b.png")  # 0, 1 and 255
    with pytest.raises(ValueError, match=r"holds the value 255.* name the value as `ignore`"):
        dataset(tmp_path).summarize_files()
    assert np.array_equal(accepted(tmp_path, ignore=255), -1 * RIM)


def test_an_image_that_its_exif_tag_turns_away_from_its_mask(tmp_path):
    save(tmp_path / "images/a.jpg", WHITE_RGB, exif=exif(3), quality=95)
    save(tmp_path / "masks/a.png", WHITE_BLOB)
    assert "layout.turn_masks=true" in refusal_of(tmp_path)
    assert np.array_equal(accepted(tmp_path, layout={"turn_masks": False}), BLOB)
    image, (mask, *_) = dataset(tmp_path, layout={"turn_masks": True})[0]
    assert np.array_equal(image[0] > 0.5, mask)


def test_train_refuses_doubtful_masks_but_not_under_the_first_rules(cli):
    save_pair("mine", TRIMAP)
    settings = ["data.train.root=mine", "data.val.root=mine", "model={classes: 3, width: 4}"]
    command = ["train", *own_config("segment"), *settings, "trainer.max_steps=1", "batch_size=2"]
    assert "For trimaps" in cli(*command, package="demo_segment", status=2).err
    save("mine/images/a.png", PHOTO, exif=exif(3))
    assert "turn_masks" in cli(*command, "rules_version=1", package="demo_segment").err


def test_stacks_are_paired_page_by_page(tmp_path):
    save(tmp_path / "images/a.tif", np.stack([PHOTO[..., 0]] * 5))
    save(tmp_path / "masks/a.tif", np.stack([BLOB] * 4 + [RIM]))
    assert np.array_equal(dataset(tmp_path)[4][1][0], RIM)
    save(tmp_path / "masks/a.tif", BLOB)
    with pytest.raises(ValueError, match=r"holds 5 image\(s\), but .* holds 1"):
        dataset(tmp_path)


@pytest.mark.parametrize(
    ("class_map", "message"),
    [
        ({1: 1, 2: 0}, "holds the value 3, which class_map lacks"),
        ({1: 2}, "maps 1 to 2, but the classes are 0 to 1"),
        ({"red": 1}, "cannot have the key red"),
        ({"other": 1}, "needs a key beside `other`"),
    ],
)
def test_a_bad_class_map_is_refused(tmp_path, class_map, message):
    save_pair(tmp_path, TRIMAP)
    with pytest.raises(ValueError, match=message):
        classes(tmp_path, class_map=class_map)
