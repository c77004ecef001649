"""A sample's five frames are consecutive, and come from one video."""

import av
import numpy as np
import pytest

from demo_frames.data.frames import Clips
from devicesafe.images.pictures import read_picture
from image_files import PHOTO, assert_shows, flat, save, save_video


def greys_of_samples(root):
    """The five grey values of each sample, for frames made by `flat`."""
    clips = Clips(root, augment=False)
    samples = [clips[index] for index in range(len(clips))]
    return [[round(255 * frame.mean().item()) for frame in (*seen, last)] for seen, last in samples]


def test_a_folder_of_labels_is_not_a_clip(tmp_path):
    for number in range(6):
        save(tmp_path / f"Test001/{number:03}.tif", flat(10 + number))
        save(tmp_path / f"Test001_gt/{number:03}.bmp", flat(0))
    assert greys_of_samples(tmp_path) == [[10, 11, 12, 13, 14], [11, 12, 13, 14, 15]]
    lines = Clips(tmp_path).summarize_files().lines
    assert "1 clip: Test001/* (6 frames)" in lines
    assert lines[-1].startswith("6 files skipped (6 .bmp)")


def names(pattern, values=range(5)):
    return [pattern.format(value) for value in values]


UNEVEN = (0, 3, 7, 9, 14)
# The clips that the files make, and other files that lie beside them.
FOLDERS = {
    "words": ([names("a_{}.png"), names("b_{}.png")], []),
    "numbers": ([names("v1_{}.png", UNEVEN), names("v2_{}.png", UNEVEN)], []),
    "a number after the counter": ([names("0_{}_1080p.png"), names("1_{}_1080p.png")], []),
    "channels": ([names("t{}_c1.png"), names("t{}_c2.png")], []),
    "extensions": ([names("{}.bmp"), names("{}.png")], []),
    "shots": ([names("shot1.{:04}.png"), names("shot2.{:04}.png")], []),
    "decimals": ([names("t_{}.png", (0.0, 0.25, 0.5, 0.75, 1.0))], []),
    "Unix times": ([names("130503110{}.png", (1.21, 1.54, 1.97, 2.23, 2.57))], []),
    "times of day": ([names("12-{}.png", ("01-00", "01-30", "02-00", "02-30", "03-00"))], []),
    "no pattern": ([names("{}.png", "abcde")], []),
    "annotations": ([names("JPEGImages/bear/{}.png")], names("Annotations/bear/{}.png")),
    "nothing but ground truth": ([names("GT/000/{}.png")], []),
    "nested labels": ([names("01/t{}.png")], names("01_GT/TRA/track{}.png")),
    "masks beside frames": ([names("{}.png")], names("{}_mask.png")),
}


@pytest.mark.parametrize("case", FOLDERS)
def test_frames_are_grouped_and_ordered_by_name(tmp_path, case):
    clips, others = FOLDERS[case]
    for name in [*others, *(name for clip in clips for name in clip)]:
        save(tmp_path / name, flat(0))
    expected = [[str(tmp_path / name) for name in clip] for clip in clips]
    assert list(Clips(tmp_path).clips.values()) == expected


def test_thumbnails_do_not_take_the_place_of_their_videos(tmp_path):
    for number in range(5):
        save_video(tmp_path / f"{number}.mp4", [flat(0)] * 6)
        save(tmp_path / f"{number}.jpg", flat(0))
    assert len(Clips(tmp_path)) == 5 * 2


def test_a_stack_of_volumes_gives_a_clip_for_each_depth(tmp_path):
    volumes = np.uint8([[flat(10 * z + t)[..., 0] for z in range(2)] for t in range(5)])
    save(tmp_path / "a.tif", volumes, imagej=True, metadata={"axes": "TZYX"})
    assert greys_of_samples(tmp_path) == [[0, 1, 2, 3, 4], [10, 11, 12, 13, 14]]


def test_a_16_bit_video_keeps_its_values(tmp_path):
    with av.open(str(tmp_path / "a.mkv"), "w") as file:
        stream = file.add_stream("ffv1", rate=25, width=16, height=16, pix_fmt="gray16le")
        for _ in range(5):
            values = np.full((16, 16), 4000, np.uint16)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(values, format="gray16le")))
        file.mux(stream.encode())
    _seen, last = Clips(tmp_path, value_range=[0, 4095])[0]
    assert last.mean().item() == pytest.approx(4000 / 4095)


def test_a_stack_is_a_clip(tmp_path):
    save(tmp_path / "a.tif", np.stack([flat(number) for number in range(5)]))
    assert greys_of_samples(tmp_path) == [[0, 1, 2, 3, 4]]


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.avi", "mpeg4")]
)
def test_a_video_is_a_clip(tmp_path, name, codec):
    save_video(tmp_path / name, [flat(12 * number) for number in range(20)], codec)
    with av.open(str(tmp_path / name)) as file:  # from start to end, without seeking
        greys = [frame.to_ndarray(format="rgb24").mean() for frame in file.decode(video=0)]
    expected = [greys[first : first + 5] for first in range(16)]
    np.testing.assert_allclose(greys_of_samples(tmp_path), expected, atol=1)


def test_a_damaged_video_is_named(tmp_path):
    (tmp_path / "a.mp4").write_bytes(b"not a video")
    with pytest.raises(ValueError, match=r"cannot read .*a\.mp4"):
        Clips(tmp_path)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_video_is_turned_and_mirrored_as_a_player_shows_it(tmp_path, turns, mirrored):
    with av.open(str(tmp_path / "a.mov"), "w") as file:
        stream = file.add_stream("png", rate=25, width=64, height=48, pix_fmt="rgb24")
        stream.set_display_rotation(90 * turns, hflip=mirrored)
        file.mux(stream.encode(av.VideoFrame.from_ndarray(PHOTO, format="rgb24")))
        file.mux(stream.encode())
    expected = np.rot90(PHOTO, turns)[:, :: -1 if mirrored else 1]
    assert_shows(read_picture(tmp_path / "a.mov"), expected / 255)


def test_bt709_colours(tmp_path):
    planes = np.uint8([150, 83, 63])[:, None, None].repeat(16, 1).repeat(16, 2)  # Y, Cb and Cr
    with av.open(str(tmp_path / "a.mkv"), "w") as file:
        stream = file.add_stream("ffv1", rate=25, width=16, height=16, pix_fmt="yuv444p")
        frame = av.VideoFrame.from_ndarray(planes, format="yuv444p")
        stream.codec_context.colorspace = frame.colorspace = 1  # BT.709
        file.mux(stream.encode(frame))
        file.mux(stream.encode())
    expected = np.full((16, 16, 3), (40, 200, 60)) / 255
    assert_shows(read_picture(tmp_path / "a.mkv"), expected, within=2 / 255)


def test_a_pyav_that_gives_wrong_colours_is_refused(tmp_path, monkeypatch):
    save_video(tmp_path / "a.mp4", [flat(0)] * 6)
    monkeypatch.setattr(av, "__version__", "16.1.0")
    with pytest.raises(ValueError, match="needs a newer PyAV"):
        Clips(tmp_path)
