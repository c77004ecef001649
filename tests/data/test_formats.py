"""Deep, unusual and many-paged files give the right values, or a message whose remedy works."""

import re
import sys

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image

from demo.data.denoise import NoisyPictures
from devicesafe.images import folders
from devicesafe.images.pictures import read_picture
from image_files import HEIGHT, PHOTO, RAMP, SCENE, WIDTH, assert_shows, exif, flat, save, scaled

RGB16 = scaled(SCENE, 65535)
AS_PLANES = {"photometric": "rgb", "planarconfig": "separate"}
AS_CHANNELS = {"imagej": True, "metadata": {"axes": "CYX"}}
TIFFS = {
    "16-bit colour": (RGB16, {}, SCENE),
    "16-bit planes": (RGB16.transpose(2, 0, 1), AS_PLANES, SCENE),
    "ImageJ channels": (RGB16.transpose(2, 0, 1), AS_CHANNELS, SCENE),
    "LZW tiles": (RGB16, {"compression": "lzw", "tile": (16, 16)}, SCENE),
    "big-endian BigTIFF": (RGB16, {"bigtiff": True, "byteorder": ">"}, SCENE),
    "16-bit with alpha": (np.dstack([RGB16, RGB16[..., 0]]), {"photometric": "rgb"}, SCENE),
    "16-bit, white is zero": (scaled(1 - RAMP, 65535), {"photometric": "miniswhite"}, RAMP),
    "packed 12-bit": (scaled(RAMP, 4095), {"bitspersample": 12}, RAMP),
    "float64": (RAMP, {}, RAMP),
    "float32 colour": (SCENE.astype(np.float32), {"photometric": "rgb"}, SCENE),
}


def whole_images(root, **arguments):
    dataset = NoisyPictures(root, crop=None, augment=False, **arguments)
    return [dataset[index][1] for index in range(len(dataset))]


@pytest.mark.parametrize("form", TIFFS)
def test_tiffs_keep_their_full_depth(tmp_path, form):
    values, options, expected = TIFFS[form]
    save(tmp_path / "a.tif", values, **options)
    (image,) = whole_images(tmp_path)
    assert_shows(image, expected)


def test_a_16_bit_colour_png_keeps_its_full_depth(tmp_path):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(RGB16))
    assert_shows(read_picture(tmp_path / "a.png"), SCENE)


@pytest.mark.parametrize("extension", ["gif", "ppm", "pgm", "avif", "jfif", "heic", "HEIC"])
def test_more_formats(tmp_path, extension):
    pillow_heif.register_heif_opener()
    grey = np.dstack([scaled(RAMP, 255, np.uint8)] * 3)
    save(tmp_path / f"a.{extension}", grey[..., 0] if extension == "pgm" else grey, quality=95)
    (image,) = whole_images(tmp_path)
    assert_shows(image, RAMP, within=4 / 255)


@pytest.mark.parametrize("scene", [RAMP, SCENE], ids=["grey", "colour"])
def test_12_bits_in_16_need_a_value_range_outside_a_run(tmp_path, scene):
    with pytest.raises(ValueError, match=r"'data\.train\.value_range=\[0,4095\]'"):
        read_picture(save(tmp_path / "a.tif", scaled(scene, 4095)))
    assert_shows(whole_images(tmp_path, value_range=[0, 4095])[0], scene, within=1 / 4095)


def write_pnm(file, values, maximum):
    kind = 5 if values.ndim == 2 else 6
    header = f"P{kind}\n# a camera\n{values.shape[1]} {values.shape[0]}\n{maximum}\n"
    file.write_bytes(header.encode() + values.astype(">u2").tobytes())


def test_one_value_range_fits_every_way_to_store_12_bits(tmp_path):
    ramp = scaled(RAMP, 4095)
    save(tmp_path / "packed.tif", ramp, bitspersample=12)
    save(tmp_path / "white is zero.tif", 4095 - ramp, photometric="miniswhite")
    write_pnm(tmp_path / "declared.pgm", ramp, 4095)
    write_pnm(tmp_path / "undeclared.ppm", np.dstack([ramp] * 3), 65535)
    images = whole_images(tmp_path, value_range=[0, 4095])
    assert len(images) == 4
    for image in images:
        assert_shows(image, RAMP, within=1 / 4095)
    assert_shows(read_picture(tmp_path / "declared.pgm"), RAMP, within=1 / 4095)


def test_the_summary_says_when_a_value_range_clips(tmp_path):
    save(tmp_path / "a.tif", RGB16)
    lines = NoisyPictures(tmp_path, value_range=[0, 4095]).summarize_files().lines
    assert "uint16 values from 0 to 65535, read as 0 to 16 and clipped to 0 to 1" in lines


def test_two_channels_are_red_and_green(tmp_path):
    save(tmp_path / "a.tif", RGB16[..., :2])
    (image,) = whole_images(tmp_path)
    assert_shows(image, SCENE * [1, 1, 0])


def test_a_rotated_cmyk_tiff(tmp_path):
    file = save(tmp_path / "a.tif", Image.fromarray(np.rot90(PHOTO)).convert("CMYK"), exif=exif(6))
    assert_shows(read_picture(file), PHOTO / 255)


def test_ome_files_that_refer_to_each_other_give_only_their_own_images(tmp_path):
    places = "".join(
        f'<TiffData FirstT="{t}" PlaneCount="1"><UUID FileName="{t}.ome.tif">urn:uuid:{t}</UUID>'
        "</TiffData>"
        for t in range(2)
    )
    sizes = f'SizeX="{WIDTH}" SizeY="{HEIGHT}" SizeC="1" SizeZ="1" SizeT="2"'
    pixels = f'<Pixels DimensionOrder="XYCZT" Type="uint8" {sizes}>{places}</Pixels>'
    for t in range(2):
        xml = f'<?xml version="1.0"?><OME UUID="urn:uuid:{t}"><Image>{pixels}</Image></OME>'
        save(tmp_path / f"{t}.ome.tif", flat(255 * t)[..., 0], description=xml, metadata=None)
    assert [image.mean().item() for image in whole_images(tmp_path)] == [0, 1]


@pytest.mark.parametrize(
    "values", [(RAMP * 255).astype(np.float32), scaled(RAMP * 2 - 1, 1000, np.int16)]
)
def test_values_outside_the_range_are_refused_and_the_remedy_works(tmp_path, values):
    save(tmp_path / "a.tif", values)
    with pytest.raises(ValueError, match=r"a\.tif has values outside") as refusal:
        whole_images(tmp_path)
    advised = re.search(r"value_range=\[(\S+),(\S+)\]", str(refusal.value)).groups()
    assert_shows(whole_images(tmp_path, value_range=list(map(float, advised)))[0], RAMP, 1e-3)


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (np.where(RAMP > 0.5, np.nan, RAMP), {}, "holds NaN"),
        (np.zeros((5, 8, 8), np.uint8), AS_CHANNELS, "has 5 channels"),
        (np.zeros((20, 20, 5), np.uint8), {}, "has 5 channels"),
    ],
)
def test_what_cannot_be_an_rgb_image_is_refused(tmp_path, values, options, message):
    with pytest.raises(ValueError, match=rf"a\.tif {message}"):
        read_picture(save(tmp_path / "a.tif", values, **options))


@pytest.mark.parametrize("value_range", [[9, 1], [4095], 4095, ["0", "1"]])
def test_a_bad_value_range_is_refused(tmp_path, value_range):
    with pytest.raises(ValueError, match=r"value_range must be \[black, white\]"):
        read_picture(save(tmp_path / "a.tif", RGB16), value_range)


@pytest.mark.parametrize("writer", ["tifffile", "imagej", "page by page", "pillow", "gif"])
def test_each_page_of_a_stack_is_an_image(tmp_path, writer):
    pages = np.stack([flat(20 * number)[..., 0] for number in range(12)])
    if writer in ("tifffile", "imagej"):
        options = {"imagej": True, "metadata": {"axes": "ZYX"}} if writer == "imagej" else {}
        save(tmp_path / "a.tif", pages, **options)
    elif writer == "page by page":
        for page in pages:
            tifffile.imwrite(tmp_path / "a.tif", page, append=True)
    else:
        first, *others = map(Image.fromarray, pages)
        name = "a.gif" if writer == "gif" else "a.tif"
        save(tmp_path / name, first, save_all=True, append_images=others)
    for image, page in zip(whole_images(tmp_path), pages, strict=True):
        assert_shows(image, page / 255)


def test_a_stack_of_multichannel_images(tmp_path):
    stack = np.stack([RGB16, RGB16[::-1]]).transpose(0, 3, 1, 2)
    save(tmp_path / "a.tif", stack, imagej=True, metadata={"axes": "TCYX"})
    first, second = whole_images(tmp_path)
    assert_shows(first, SCENE)
    assert_shows(second, SCENE[::-1])


def test_heic_files_are_refused_without_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    (tmp_path / "a.heic").touch()
    save(tmp_path / "b.jpg", PHOTO)
    install = re.escape('pip install -e ".[heic]"')
    with pytest.raises(ValueError, match=install):
        folders.find_images(tmp_path)
    with pytest.raises(ValueError, match=install):
        read_picture(tmp_path / "a.heic")


@pytest.mark.parametrize("extension", ["heic", "avif"])
@pytest.mark.parametrize("bits", [10, 12])
@pytest.mark.parametrize("mode", ["I;16", "RGB;16"])
def test_deep_heic_and_avif_keep_their_bits(tmp_path, monkeypatch, extension, bits, mode):
    file, white = tmp_path / f"a.{extension}", 2**bits - 1
    values = scaled(RAMP if mode == "I;16" else SCENE, white)
    if extension == "avif":
        file.write_bytes(imagecodecs.avif_encode(values, level=100, bitspersample=bits, speed=10))
    else:
        monkeypatch.setattr(pillow_heif.options, "SAVE_HDR_TO_12_BIT", bits == 12)
        image = pillow_heif.from_bytes(mode, (WIDTH, HEIGHT), (values << 16 - bits).tobytes())
        lossless = {"chroma": 444, "matrix_coefficients": 0} if mode == "RGB;16" else {}
        image.save(file, quality=-1, **lossless)
    assert_shows(read_picture(file), values / white)


@pytest.mark.parametrize("colours", ["jpeg", "CMYK", "LAB"])
def test_a_thumbnail_before_a_tiffs_image_is_skipped(tmp_path, colours):
    values, options = PHOTO, {"compression": "jpeg", "compressionargs": {"level": 95}}
    if colours == "CMYK":
        values, options = np.dstack([255 - PHOTO, PHOTO[..., 0] // 4]), {"photometric": "separated"}
    elif colours == "LAB":
        options = {"photometric": "cielab"}
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(values[::4, ::4], subfiletype=1, **options)
        file.write(values, **options)
    (image,) = whole_images(tmp_path)
    with Image.open(tmp_path / "a.tif") as expected:
        expected.seek(1)
        assert_shows(image, np.asarray(expected.convert("RGB")) / 255)


def test_a_linked_folder_counts_once(tmp_path):
    for name in ("data/real/a.png", "elsewhere/b.png"):
        save(tmp_path / name, PHOTO)
    links = {"latest": "data/real", "outside": "elsewhere", "outside_again": "elsewhere"}
    for name, folder in links.items():
        (tmp_path / "data" / name).symlink_to(tmp_path / folder)
    expected = [str(tmp_path / "data" / name) for name in ("outside/b.png", "real/a.png")]
    assert folders.find_images(tmp_path / "data") == expected
