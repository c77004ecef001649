"""Pictures, masks and folders as people really save them."""

import sys

import numpy as np
import pytest
import torch
from PIL import Image

from demo_frames.data.frames import Clips
from demo_segment.data.distances import distance_maps
from demo_segment.data.segment import MaskedPictures
from devicesafe.images import pictures
from devicesafe.images.crops import Crop
from devicesafe.images.folders import find_images
from devicesafe.images.masks.class_map import ClassMap
from devicesafe.images.masks.reading import load_mask
from image_files import save
from rendering import SLUGS, own_config
from running import summary

# Blocks of 16 pixels, which JPEG keeps nearly whole.
RGB = np.random.default_rng(0).integers(0, 256, (2, 3, 3), np.uint8).repeat(16, 0).repeat(16, 1)
GREY = RGB[..., 0]
COLOUR = Image.fromarray(RGB)


def rotated(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    return image.transpose(Image.Transpose.ROTATE_90), {"exif": exif}


JPEG = {"quality": 100, "subsampling": 0}
FORMS = {
    "a.png": (COLOUR, {}, RGB),
    "a.bmp": (COLOUR, {}, RGB),
    "a.tiff": (COLOUR, {"compression": "tiff_lzw"}, RGB),
    "a.webp": (COLOUR, {"lossless": True}, RGB),
    "a.jpg": (COLOUR, JPEG, RGB),
    "UPPER.JPEG": (COLOUR, JPEG, RGB),
    "with space [1] (写真).png": (COLOUR, {}, RGB),
    "rgba.png": (COLOUR.convert("RGBA"), {}, RGB),
    "palette.png": (COLOUR.quantize(6), {}, RGB),
    "palette with alpha.png": (COLOUR.quantize(6), {"transparency": b"\xfe" * 6}, RGB),
    "cmyk.tif": (COLOUR.convert("CMYK"), {}, RGB),
    "cmyk.jpg": (COLOUR.convert("CMYK"), JPEG, RGB),
    "exif.png": (*rotated(COLOUR), RGB),
    "exif.tif": (*rotated(COLOUR), RGB),
    "exif.jpg": (rotated(COLOUR)[0], rotated(COLOUR)[1] | JPEG, RGB),
    "grey.png": (Image.fromarray(GREY), {}, GREY),
    "grey with alpha.png": (Image.fromarray(GREY).convert("LA"), {}, GREY),
    "one bit.png": (Image.fromarray(GREY > 99), {}, (GREY > 99) * 255),
    "16 bits.png": (Image.fromarray(GREY.astype(np.uint16) * 257), {}, GREY),
    "16 bits.tif": (Image.fromarray(GREY.astype(np.uint16) * 257), {}, GREY),
    "big-endian.tif": (
        Image.frombytes("I;16B", (48, 32), (GREY.astype(int) * 257).astype(">u2").tobytes()),
        {},
        GREY,
    ),
    "float.tif": (Image.fromarray(GREY / np.float32(255)), {}, GREY),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_tensor(tmp_path, name):
    image, options, expected = FORMS[name]
    save(tmp_path / "nested/deep" / name, image, **options)
    (file,) = find_images(tmp_path)
    expected = torch.tensor(np.atleast_3d(expected) / 255).float().movedim(-1, 0).expand(3, -1, -1)
    within = 2.5 / 255 if "quality" in options else 1e-6
    torch.testing.assert_close(pictures.read_picture(file), expected, rtol=0, atol=within)


def test_other_files_are_skipped_and_none_is_opened(tmp_path):
    names = ["b10.png", "b2.png", "sub/a.png", "._b2.png", ".hidden.png", "Thumbs.db", "a.txt"]
    for name in [*names, ".git/a.png", "__MACOSX/a.png", "film.mp4"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    assert find_images(tmp_path) == [str(tmp_path / n) for n in ("b2.png", "b10.png", "sub/a.png")]


def test_crops_copy_the_same_pixels_from_every_picture():
    numbers = torch.arange(15).view(3, 5)
    for size in (2, 11):
        mask, picture = Crop(size, augment=True)(numbers, numbers[None].float())
        assert mask.shape == (size, size)
        assert torch.equal(picture[0], mask.float())
    assert Crop(3, augment=False)(numbers)[0].tolist() == [[1, 2, 3], [6, 7, 8], [11, 12, 13]]
    assert torch.equal(Crop(9, augment=False)(numbers)[0], numbers)


def palette(values):
    image = Image.fromarray(np.uint8([values]))
    image.putpalette([200, 0, 0, 0, 200, 0, 0, 0, 200] * 85 + [9, 9, 9])
    return image


@pytest.mark.parametrize(
    ("image", "classes", "ignore", "expected"),
    [
        (np.uint8([[0, 1, 2]]), 2, None, [0, 1, 2]),
        (palette([0, 2, 255]), 2, 255, [0, 2, -1]),
        (np.uint8([[0, 255, 0]]), 1, None, [0, 1, 0]),
        (np.uint8([[0, 255, 0]]), 1, 255, [0, -1, 0]),
        (np.uint8([[0, 255, 128]]), 1, 128, [0, 1, -1]),
        (np.uint16([[0, 2, 999]]), 2, 999, [0, 2, -1]),
        (np.array([[False, True, True]]), 1, None, [0, 1, 1]),
        (np.uint8([[[0] * 3, [255] * 3, [0] * 3]]), 1, None, [0, 1, 0]),
    ],
)
def test_masks_keep_their_class_numbers(tmp_path, image, classes, ignore, expected):
    mask = load_mask(str(save(tmp_path / "m.png", image)), ClassMap(classes, ignore, None))
    assert mask.to_classes(mask.labels).tolist() == [expected]


def test_distance_maps_against_brute_force():
    mask = torch.zeros(30, 34, dtype=torch.long)
    mask[2:24, 3:25], mask[26, 30] = 1, 2
    points = torch.cartesian_prod(torch.arange(30.0), torch.arange(34.0))
    apart = (points[:, None] - points).norm(dim=-1)
    for number, found in enumerate(distance_maps(mask, 3), 1):
        inside = (mask == number).flatten()
        border = apart.masked_fill(inside[:, None] == inside, torch.inf).amin(1) - 0.5
        torch.testing.assert_close(found.flatten(), (8 + border * (2 * inside - 1)).clamp(0, 16))


def own_folder(folder, task):
    """Three sizes, one of them below the crop. Returns the arguments, and one picture."""
    for number, (height, width) in enumerate([(32, 48), (9, 5), (21, 30)]):
        for frame in range(5 if task == "frames" else 1):
            file = save(folder / f"images/{number}/{frame}.png", RGB[:height, :width])
        if task == "segment":
            save(folder / f"masks/{number}/0.tif", GREY[:height, :width] > 99)
    roots = [f"data.train.root={folder}", f"data.val.root={folder}", "data.train.crop=16"]
    return ["train", *own_config(task), *roots, "trainer.max_steps=2", "run_dir=run"], file


@pytest.mark.parametrize("task", ["denoise", "frames", "segment"])
def test_mixed_sizes_train_and_validate(cli, workdir, task):
    cli(*own_folder(workdir / "data", task)[0], package=SLUGS[task])
    assert summary()["val"]["samples"] == 3
    evaluate = ["evaluate", "run/checkpoints/last.ckpt", "val_batch_size=2"]
    assert "val_batch_size=1" in cli(*evaluate, package=SLUGS[task], status=2).err


@pytest.mark.parametrize(
    "way",
    [
        [],
        ["workers=1"],
        pytest.param(
            ["trainer.devices=2", "trainer.accelerator=cpu"], marks=pytest.mark.exhaustive
        ),
    ],
)
def test_a_truncated_file_is_named(cli, workdir, way):
    arguments, file = own_folder(workdir / "data", "denoise")
    file.write_bytes(file.read_bytes()[:60])
    assert f"cannot read the picture {file}" in cli(*arguments, *way, status=2).err


@pytest.mark.parametrize("size", [(8001, 8000), (20000, 9000)])
def test_too_many_pixels(tmp_path, size):
    with pytest.raises(ValueError, match=r"huge\.png has more than 64,000,000 pixels"):
        pictures.read_picture(save(tmp_path / "huge.png", Image.new("1", size)))


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (None, "images/2/0.png has no mask"),
        (np.zeros((4, 6), np.uint8), "masks/2/0.tif is 6 x 4 pixels, but"),
        (np.full((21, 30), 7, np.uint8), "masks/2/0.tif holds the value 7"),
        (RGB[:21, :30], "masks/2/0.tif is in colour"),
    ],
)
def test_a_bad_mask_is_named_from_a_worker(cli, workdir, mask, message):
    arguments, _ = own_folder(workdir / "data", "segment")
    (file := workdir / "data/masks/2/0.tif").unlink()
    if mask is not None:
        save(file, mask)
    assert message in cli(*arguments, "workers=1", package="demo_segment", status=2).err


def test_two_masks_of_one_name(tmp_path):
    for name in ("images/a.png", "masks/a.png", "masks/a.bmp"):
        save(tmp_path / name, GREY)
    with pytest.raises(ValueError, match="share a name"):
        MaskedPictures(tmp_path)


def test_bad_clips(cli, workdir, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)  # as without the video extra
    arguments, file = own_folder(workdir / "data", "frames")
    (workdir / "data/images/0.mp4").touch()  # beside its frames, which is fine
    save(file, GREY)
    with pytest.raises(ValueError, match=r"4\.png differs in size"):
        Clips(workdir / "data")[2]
    (workdir / "data/my film.MP4").touch()
    error = cli(*arguments, package="demo_frames", status=2).err
    assert f"ffmpeg -i '{workdir}/data/my film.MP4'" in error
    assert 'pip install -e ".[video]"' in error
