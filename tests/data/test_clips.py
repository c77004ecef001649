"""A sample's five frames are consecutive, and come from one video."""

import av
import numpy as np
import pytest

from demo_frames.data.frames import Clips
from image_files import flat, save, save_video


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


@pytest.mark.parametrize("videos", [("a_", "b_"), ("video1_frame", "video2_frame")])
def test_videos_that_share_a_folder_stay_apart(tmp_path, videos):
    for number in range(10):
        save(tmp_path / f"{videos[number // 5]}{number % 5}.png", flat(number))
    assert greys_of_samples(tmp_path) == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]


def test_frames_named_by_timestamps_stay_together(tmp_path):
    for number, time in enumerate(["1.210", "1.542", "1.907", "2.230", "2.571", "2.899"]):
        save(tmp_path / f"130503110{time}.png", flat(number))
    assert greys_of_samples(tmp_path) == [[0, 1, 2, 3, 4], [1, 2, 3, 4, 5]]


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
