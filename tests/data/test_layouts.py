"""Images find their masks in the folders of public datasets, with the manual's configs."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from demo import load_config
from demo_segment.data.segment import MaskedPictures
from devicesafe.engine.building.datasets import build_dataset
from image_files import BLOB, PHOTO, RIM, WHITE_BLOB, save
from pages import blocks
from rendering import MANUAL, project


def paired_names(dataset):
    return [(Path(image).name, Path(mask).name) for image, mask in dataset.mask_of.items()]


def from_the_manual(name):
    """The training and validation sets of a config in docs/data.md."""
    folder = project("segment")
    Path("configs/default.yaml").write_text((folder / "configs/default.yaml").read_text())
    (block,) = [block for block in blocks(MANUAL / "masks.md") if block.file == name]
    Path(name).write_text(block.code)
    return [build_dataset(load_config(name), split) for split in ("train", "val")]


def test_pascal_voc(workdir):
    mask = Image.fromarray(np.select([BLOB, RIM], [15, 255], 0).astype(np.uint8))
    mask.putpalette([0, 0, 0] + [192, 128, 128] * 255)
    for name in ("2007_01", "2007_02", "2007_03"):
        save(f"VOC2012/JPEGImages/{name}.jpg", PHOTO)
    for name in ("2007_01", "2007_03"):
        save(f"VOC2012/SegmentationClass/{name}.png", mask)
    (lists := Path("VOC2012/ImageSets/Segmentation")).mkdir(parents=True)
    (lists / "train.txt").write_text("2007_01\n")
    (lists / "val.txt").write_text("2007_03\n")

    train, val = from_the_manual("configs/voc.yaml")
    assert paired_names(train) == [("2007_01.jpg", "2007_01.png")]
    assert paired_names(val) == [("2007_03.jpg", "2007_03.png")]
    assert np.array_equal(val[0][1][0], np.select([BLOB, RIM], [15, -1], 0))


def test_cityscapes(workdir):
    ids = np.select([BLOB, RIM], [26, 1], 7).astype(np.uint8)  # a car, the ego vehicle and road
    for name in ("train/ulm/ulm_000000_000019", "val/lindau/lindau_000000_000019"):
        save(f"cityscapes/leftImg8bit/{name}_leftImg8bit.png", PHOTO)
        save(f"cityscapes/gtFine/{name}_gtFine_labelIds.png", ids)
        for kind in ("color", "instanceIds"):
            save(f"cityscapes/gtFine/{name}_gtFine_{kind}.png", PHOTO)

    train, val = from_the_manual("configs/cityscapes.yaml")
    assert [mask for _, mask in paired_names(train)] == ["ulm_000000_000019_gtFine_labelIds.png"]
    assert np.array_equal(val[0][1][0], np.select([BLOB, RIM], [14, -1], 1))


@pytest.mark.parametrize(
    ("image", "mask", "layout"),
    [
        ("x.jpg", "x_mask.gif", None),
        ("images/x.jpg", "masks/x_mask.gif", None),
        ("images/c_leftImg8bit.png", "masks/c_gtFine_labelIds.png", None),
        ("x.jpg", "masks/x.png", None),
        ("train/x.jpg", "train_masks/x_mask.gif", {"images": "train", "masks": "train_masks"}),
        ("1_sat.jpg", "1_roads.png", {"image_suffix": "_sat", "mask_suffix": "_roads"}),
    ],
)
def test_names_and_folders(tmp_path, image, mask, layout):
    pair = str(save(tmp_path / image, PHOTO)), str(save(tmp_path / mask, WHITE_BLOB))
    dataset = MaskedPictures(tmp_path, crop=None, augment=False, layout=layout)
    assert list(dataset.mask_of.items()) == [pair]
    assert np.array_equal(dataset[0][1][0], BLOB)


@pytest.fixture
def partly_labelled(tmp_path):
    for name in ("a", "b", "c"):
        save(tmp_path / f"images/{name}.jpg", PHOTO)
    for name in ("a", "b"):
        save(tmp_path / f"masks/{name}.png", WHITE_BLOB)
    return tmp_path


def test_unlabelled_images_are_left_out_only_on_request(partly_labelled):
    with pytest.raises(ValueError, match=r"c\.jpg has no mask.*layout.skip_unlabelled=true"):
        MaskedPictures(partly_labelled)
    dataset = MaskedPictures(partly_labelled, layout={"skip_unlabelled": True})
    assert len(dataset) == 2
    assert "1 file skipped (1 .jpg)" in dataset.summarize_files().lines[-1]


@pytest.mark.parametrize("text", ["b\n", "\ufeffb.jpg\r\n\r\n", "# chosen\n b \nb", "b 1 2\n"])
def test_a_list_of_names(partly_labelled, text):
    (partly_labelled / "list.txt").write_text(text, "utf-8", newline="")
    assert paired_names(MaskedPictures(partly_labelled, names="list.txt")) == [("b.jpg", "b.png")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"names": "list.txt"}, "line 2 of .* names 'd', which is not among the images"),
        ({"names": "missing.txt"}, "cannot read the list of names"),
        ({"layout": {"mask": "labels"}}, "Did you mean masks?"),
        ({"layout": {"images": 2012}}, "layout.images cannot be 2012"),
    ],
)
def test_a_bad_layout_is_refused(partly_labelled, arguments, message):
    (partly_labelled / "list.txt").write_text("a\nd\n")
    with pytest.raises(ValueError, match=message):
        MaskedPictures(partly_labelled, **arguments)
