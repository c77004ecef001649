"""The other four forum cases, against values worked out apart from them."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from demo import losses, metrics, models
from demo.data.pictures import read_picture, to_image
from demo.devicesafe import assert_device_safe, virtual_gpus
from rendering import project


def segmentation(batch=3):
    torch.manual_seed(0)
    prediction = (
        torch.randn(batch, 3, 3, 4) * 9,
        torch.randn(batch, 2, 3, 4) * 12,
        torch.randn(batch, 2),
    )
    mask = torch.randint(-1, 3, (batch, 3, 4))
    mask[0] = -1
    return prediction, (mask, torch.rand(batch, 2, 3, 4) * 16, torch.randint(2, (batch, 2)).float())


def segmentation_by_loop(prediction, target, weights):
    logits, distance, existence, mask, true_distance, exists = (
        z.tolist() for z in (*prediction, *target)
    )
    entropy, mse, bce, kl = [], [], [], []
    for b in range(len(mask)):
        errors = total = 0
        for i, j in itertools.product(range(3), range(4)):
            odds = [math.exp(logits[b][k][i][j]) for k in range(3)]
            if (label := mask[b][i][j]) != -1:
                errors -= weights[label] * math.log(odds[label] / sum(odds))
                total += weights[label]
            for k in range(2):
                mse.append((distance[b][k][i][j] - true_distance[b][k][i][j]) ** 2)
                p, q = min(max(distance[b][k][i][j], 0), 16) / 16, odds[k + 1] / sum(odds)
                p, p_, q, q_ = (max(z, 1e-6) for z in (p, 1 - p, q, 1 - q))
                kl.append(p * math.log(p / q) + p_ * math.log(p_ / q_))
        entropy.append(errors / total if total else 0)
        for k in range(2):
            sure = 1 / (1 + math.exp(-existence[b][k]))
            bce.append(-math.log(sure if exists[b][k] else 1 - sure))
    return sum(
        w * sum(term) / len(term) for w, term in ((1, entropy), (1, mse), (0.1, bce), (10, kl))
    )


@pytest.mark.parametrize("weights", [None, [0.5, 2, 3]])
def test_segmentation_loss_equals_the_formula_on_every_call(weights):
    prediction, target = segmentation()
    loss = losses.SegmentationLoss(weights)
    expected = segmentation_by_loop(prediction, target, weights or [1, 1, 1])
    for _ in range(2):
        assert loss([z.double() for z in prediction], target).item() == pytest.approx(expected)
        assert loss(prediction, target).item() == pytest.approx(expected, rel=1e-4)


def test_segmentation_loss_trains_the_distance_by_its_error_alone():
    (logits, distance, existence), target = segmentation()
    losses.SegmentationLoss()((logits, distance.requires_grad_(), existence), target).backward()
    torch.testing.assert_close(distance.grad, 2 * (distance - target[1]) / distance.numel())


def test_previous_difference_over_steps_a_short_batch_and_a_reload():
    layer, weight = models.PreviousDifference(1, start=1), torch.ones((), requires_grad=True)
    previous, changes = None, []
    for value in (3.0, 7.0):
        change, previous = layer(weight * torch.full((4, 1, 2, 2), value), previous)
        change.mean().backward()
        changes.append(change.mean().item())
    assert changes == [2, 4]
    fresh = models.PreviousDifference(1)
    fresh.load_state_dict(layer.state_dict())
    assert fresh(torch.full((1, 1, 2, 2), 9.0))[0].flatten().tolist() == [8] * 4


def test_masked_linear_trains_only_inside_its_map():
    layer = models.MaskedLinear(2)
    layer.weight.data = torch.tensor([[1.0, 2], [3, 4]])
    (output := layer(torch.tensor([10.0, 1]))).sum().backward()
    assert output.tolist() == [10, 34]
    assert [w.grad.tolist() for w in layer.parameters()] == [[[10, 0], [10, 1]]]


def test_append_coordinates():
    output = models.AppendCoordinates()(torch.zeros(1, 1, 2, 3, dtype=torch.float16))
    assert output.dtype == torch.float16
    assert output[0, 1:].tolist() == [[[-1, -1, -1], [1, 1, 1]], [[-1, 0, 1], [-1, 0, 1]]]


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (37, 22)])
def test_unet_takes_any_size(size):
    assert models.UNet(3, 5)(torch.rand(2, 3, *size)).shape == (2, 5, *size)


def test_metrics():
    errors = torch.tensor([0.1, 0.01])[:, None, None, None].expand(2, 3, 4, 4)
    assert metrics.PSNR()(errors, torch.zeros(2, 3, 4, 4)).item() == pytest.approx(30)
    iou = metrics.IoU(classes=3)
    for found, mask in (([1, 1, 0], [1, 0, 1]), ([2, 2, 1], [2, -1, 1])):
        logits = F.one_hot(torch.tensor([[found]]), 4).movedim(-1, 1)
        iou.update([logits], [torch.tensor([[mask]])])
    assert iou.compute().item() == (2 / 4 + 1 / 1) / 2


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
    fit_on_second_gpu(warp := models.AffineWarp(photo, 3, learn_picture=False), views, 0.005)
    torch.testing.assert_close(warp.poses.data, torch.tensor(POSES), rtol=0, atol=0.01)


def test_affine_warp_learns_the_picture():
    photo, views = photograph_and_views()
    warp = models.AffineWarp(torch.full_like(photo, 0.5), 3)
    warp.poses.data = torch.tensor(POSES) * 0.9
    fit_on_second_gpu(warp, views, 0.01)
    assert F.l1_loss(warp.picture, photo) < F.l1_loss(torch.full_like(photo, 0.5), photo) / 4


def images():
    return torch.rand(4, 3, 8, 8, requires_grad=True)


PARTS = {
    "fused": (losses.FusedGradientLoss, lambda: (images(), images())),
    "segmentation": (lambda: losses.SegmentationLoss([1, 2, 3]), lambda: segmentation(4)),
    "previous": (lambda: models.PreviousDifference(3), lambda: (images(),)),
    "warp": (lambda: models.AffineWarp(torch.rand(3, 8, 8), 4), lambda: (torch.arange(4),)),
    "masked": (lambda: models.MaskedLinear(8), lambda: (images(),)),
    "coordinates": (models.AppendCoordinates, lambda: (images(),)),
}


@pytest.mark.parametrize("name", PARTS)
def test_part_is_device_safe(name):
    assert_device_safe(*PARTS[name])
