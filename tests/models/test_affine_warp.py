"""`AffineWarp` recovers what Pillow did to a photograph."""

import math

import torch
import torch.nn.functional as F
from PIL import Image

from demo import models
from devicesafe import assert_device_safe, virtual_gpus
from devicesafe.images import read_picture, to_image
from rendering import project

POSES = [[0.15, 0.1, -0.05], [-0.1, -0.08, 0.06], [0.0, 0.0, 0.0]]


def photograph_and_views():
    """The views come from Pillow, whose matrix is in pixels and about the corner."""
    photo = F.avg_pool2d(read_picture(project("denoise") / "samples/train/astronaut.jpg"), 8)
    views = []
    for angle, x, y in POSES:
        c, s = math.cos(angle), math.sin(angle)
        matrix = c, -s, 16 * (x + 1 - c + s), s, c, 16 * (y + 1 - s - c)
        view = to_image(photo).transform((32, 32), Image.AFFINE, matrix, Image.BILINEAR)
        views.append(torch.tensor(list(view.tobytes())).view(32, 32, 3).permute(2, 0, 1) / 255)
    return photo, torch.stack(views)


def fit_on_second_gpu(warp, views, lr):
    with virtual_gpus(2):
        warp.to("cuda:1")
        optimizer = torch.optim.Adam(warp.parameters(), lr)
        for _ in range(120):
            optimizer.zero_grad()
            F.l1_loss(warp(torch.arange(3, device="cuda:1")), views.to("cuda:1")).backward()
            optimizer.step()
        assert warp.poses.device == torch.device("cuda:1")
        warp.cpu()


def test_affine_warp_recovers_rotation_and_shift():
    photo, views = photograph_and_views()
    warp = models.AffineWarp(photo, 3, learn_picture=False)
    fit_on_second_gpu(warp, views, lr=0.005)
    torch.testing.assert_close(warp.poses.data, torch.tensor(POSES), rtol=0, atol=0.01)


def test_affine_warp_learns_the_image():
    photo, views = photograph_and_views()
    warp = models.AffineWarp(torch.full_like(photo, 0.5), 3)
    warp.poses.data = torch.tensor(POSES) * 0.9
    fit_on_second_gpu(warp, views, lr=0.01)
    assert F.l1_loss(warp.picture, photo) < F.l1_loss(torch.full_like(photo, 0.5), photo) / 4


def test_affine_warp_is_device_safe():
    assert_device_safe(
        lambda: models.AffineWarp(torch.rand(3, 8, 8), 4), lambda: (torch.arange(4),)
    )
