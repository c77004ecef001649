"""Small images and masks with known values, and ways to save them."""

from pathlib import Path

import av
import numpy as np
import tifffile
import torch
from PIL import Image

HEIGHT, WIDTH = 48, 64
_rows, _columns = np.mgrid[:HEIGHT, :WIDTH]
_radius = np.hypot(_rows - 18, _columns - 22)

BLOB = _radius < 12  # off-centre, so that a flip or a turn shows
RIM = (_radius < 15) & ~BLOB
WHITE_BLOB = BLOB.astype(np.uint8) * 255
RAMP = _columns / (WIDTH - 1)  # from 0 to 1
SCENE = np.dstack([RAMP, _rows / (HEIGHT - 1), 0.2 + 0.6 * BLOB])


def scaled(values, white, dtype=np.uint16):
    return (values * white).round().astype(dtype)


PHOTO = scaled(SCENE, 255, np.uint8)


def save(path, values, **options):
    """Writes arrays named .tif with tifffile, and all else with Pillow."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(values, Image.Image):
        values.save(path, **options)
    elif path.suffix == ".tif":
        tifffile.imwrite(path, values, **options)
    else:
        Image.fromarray(values).save(path, **options)
    return path


def save_pair(root, mask, mask_name="a.png", image_name="a.png", **options):
    save(Path(root, "images", image_name), PHOTO)
    return save(Path(root, "masks", mask_name), mask, **options)


def save_video(path, frames, codec="libx264"):
    """Has several key frames, and frames that are stored out of order."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, rate=25, options={"g": "6", "bf": "2"})
        stream.height, stream.width = frames[0].shape[:2]
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        file.mux(stream.encode())
    return path


def flat(grey):
    return np.full((HEIGHT, WIDTH, 3), grey, np.uint8)


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def assert_shows(tensor, expected, within=1e-4):
    """Compares a tensor [3, H, W] with an array [H, W] or [H, W, 3], from 0 to 1."""
    expected = torch.tensor(np.atleast_3d(expected).copy()).float().movedim(-1, 0).expand(3, -1, -1)
    torch.testing.assert_close(tensor, expected, rtol=0, atol=within)
