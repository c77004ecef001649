"""Reading a file's pages takes linear work, and a small file cannot claim all memory."""

import multiprocessing
import random
import sys
import zlib

import av
import numpy as np
import pytest
import tifffile
from PIL import GifImagePlugin, Image

from devicesafe.images.decoding import playback, video
from devicesafe.images.decoding.images import decode_image
from devicesafe.images.folders import find_images
from devicesafe.images.pictures import load_pixels
from devicesafe.images.run_rules import DEFAULT_MAX_PIXELS
from image_files import save, save_video

COUNT = 96
PAGES = np.random.default_rng(0).integers(0, 256, (COUNT, 16, 16), dtype=np.uint8)
SHUFFLED = random.Random(0).sample(range(COUNT), COUNT)
FRAMES = [np.dstack([page] * 3) for page in PAGES]


@pytest.fixture(autouse=True)
def as_for_large_frames(monkeypatch):
    monkeypatch.setattr(playback, "REMEMBERED_PIXELS", 0)


def count_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(None) or function(*a, **k))
    return calls


def save_pages(path):
    first, *others = map(Image.fromarray, PAGES)
    return save(path, first, save_all=True, append_images=others)


def decoded(path):
    return decode_image(path, DEFAULT_MAX_PIXELS).array


@pytest.mark.parametrize("writer", ["pillow", "page by page", "jpeg"])
def test_a_stack_is_parsed_once(tmp_path, monkeypatch, writer):
    if writer == "pillow":
        save_pages(tmp_path / "a.tif")
    else:
        with tifffile.TiffWriter(tmp_path / "a.tif") as file:
            for frame in FRAMES:
                file.write(frame, compression="jpeg" if writer == "jpeg" else None)
    parsed = [
        count_calls(monkeypatch, kind, "__init__")
        for kind in (tifffile.TiffPage, tifffile.TiffFrame)
    ]
    pages = find_images(tmp_path)
    for number in SHUFFLED:
        np.testing.assert_allclose(decoded(pages[number])[..., 0], PAGES[number] * 1.0, atol=12)
    assert sum(map(len, parsed)) < 4 * COUNT


@pytest.mark.parametrize("name", ["a.tif", "a.gif"])
def test_a_rewritten_stack_is_read_anew(tmp_path, name):
    page = find_images(save_pages(tmp_path / name))[1]
    decoded(page)
    first, *others = map(Image.fromarray, PAGES[::-2])
    save(tmp_path / name, first, save_all=True, append_images=others)
    assert np.array_equal(decoded(page)[..., 0], PAGES[-3])


@pytest.mark.parametrize(
    ("read", "order", "passes"),
    [(decoded, range(COUNT), 1), (lambda page: load_pixels(page).array, SHUFFLED, 17)],
    ids=["in order", "shuffled"],
)
def test_a_gif_is_decoded_a_fixed_number_of_times(tmp_path, monkeypatch, read, order, passes):
    pages = find_images(save_pages(tmp_path / "a.gif"))
    frames = count_calls(monkeypatch, GifImagePlugin.GifImageFile, "load_end")
    for number in order:
        assert np.array_equal(read(pages[number]), FRAMES[number])
    assert len(frames) <= passes * COUNT


@pytest.mark.parametrize(
    ("name", "codec"), [("a.avi", "mpeg4"), ("a.avi", "libx264"), ("a.mp4", "libx264")]
)
@pytest.mark.parametrize(("order", "most"), [(range(COUNT), 1), (SHUFFLED, 8)])
def test_a_video_is_decoded_from_the_nearest_key_frame(
    tmp_path, monkeypatch, name, codec, order, most
):
    file = str(save_video(tmp_path / name, FRAMES, codec))
    with av.open(file) as container:
        expected = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    frames = count_calls(monkeypatch, video.Index, "learn")
    for number in order:
        assert np.array_equal(decoded(f"{file}/{number:06}"), expected[number])
    assert COUNT <= len(frames) <= most * COUNT


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.parametrize("name", ["a.tif", "a.gif", "a.avi"])
def test_forked_workers_do_not_share_a_reader(tmp_path, name):
    file = save_video(tmp_path / name, FRAMES) if name == "a.avi" else save_pages(tmp_path / name)
    pages = [f"{file}/{number:06}" for number in range(COUNT)]
    expected = [decoded(page) for page in pages]
    decoded(pages[0])
    with multiprocessing.get_context("fork").Pool(3) as pool:
        assert np.array_equal(pool.map_async(decoded, pages, chunksize=1).get(60), expected)
    assert np.array_equal(decoded(pages[1]), expected[1])


def write_undecodable(path, chunks, **options):
    """Only the header is valid, so the file is refused by that or not as expected."""
    data = (zlib.compress(b"") for _ in range(chunks))
    tifffile.imwrite(path, data, compression="zlib", **{"dtype": "u1"} | options)


GREY = {"photometric": "minisblack"}
INTERLEAVED = {"planarconfig": "contig", "rowsperstrip": 8000}


@pytest.mark.parametrize(
    ("chunks", "options", "message"),
    [
        (1, {"shape": (8000, 8000, 64), **GREY, **INTERLEAVED}, "has 64 channels"),
        (1, {"shape": (8000, 8000, 64), "photometric": "rgb", **INTERLEAVED}, "decodes to more"),
        (
            1,
            {"shape": (8000, 8000, 4), "dtype": "f8", "photometric": "rgb", **INTERLEAVED},
            "decodes to more",
        ),
        (99, {"shape": (99, 10**6, 3), "rowsperstrip": 10**6, **GREY}, "has more than 64,000,000"),
        (1, {"shape": (16, 16), "tile": (49152, 49152)}, "decodes to more"),
    ],
)
def test_a_tiff_that_decodes_to_gigabytes_is_refused(tmp_path, chunks, options, message):
    write_undecodable(tmp_path / "a.tif", chunks, **options)
    with pytest.raises(ValueError, match=rf"a\.tif {message}"):
        decoded(str(tmp_path / "a.tif"))


OME = (
    '<?xml version="1.0"?><OME><Image><Pixels DimensionOrder="XYCZT" Type="uint8" SizeX="16" '
    'SizeY="16" SizeC="1" SizeZ="2000" SizeT="1000"><TiffData/></Pixels></Image></OME>'
)


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ('{"shape": [2000000, 16, 16], "truncated": true}', "claims more than 1,000,000 pages"),
        ('{"shape": [9000, 16, 16], "truncated": true}', "too short for the pages"),
        ('{"shape": [9000, 16, 16]}', "too short for the pages"),
        (OME.replace("2000", "2"), "too short for the pages"),
        (OME, "claims more than 1,000,000 pages"),
    ],
)
def test_a_tiff_that_claims_pages_is_refused(tmp_path, description, message):
    save(tmp_path / "a.tif", PAGES[0], description=description, metadata=None)
    with pytest.raises(ValueError, match=message):
        find_images(tmp_path)


def test_a_strip_that_is_larger_than_its_tiff_is_refused(tmp_path):
    strip = save(tmp_path / "strip.jpg", np.zeros((1000, 1000), np.uint8)).read_bytes()
    tifffile.imwrite(tmp_path / "a.tif", iter([strip]), shape=(16, 16), dtype="u1", compression=7)
    with pytest.raises(ValueError, match="larger than its header says"):
        decoded(str(tmp_path / "a.tif"))


def test_a_gif_of_tiny_frames_on_a_huge_canvas_is_refused(tmp_path):
    content = save(tmp_path / "a.gif", Image.new("P", (1, 1))).read_bytes()
    frame = content[content.index(b",") : -1]
    canvas = (8000).to_bytes(2, "little") * 2
    (tmp_path / "a.gif").write_bytes(content[:6] + canvas + content[10:-1] + frame * 200 + b";")
    with pytest.raises(ValueError, match="decodes to more than"):
        find_images(tmp_path)


def test_a_huge_video_is_refused_before_it_is_decoded(tmp_path, monkeypatch):
    file = save_video(tmp_path / "a.mp4", FRAMES[:8])
    frames = count_calls(monkeypatch, video.Index, "learn")
    with pytest.raises(ValueError, match="has more than 100 pixels"):
        decode_image(str(file), 100)
    assert not frames
