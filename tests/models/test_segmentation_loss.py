"""`SegmentationLoss` against its formula, worked out pixel by pixel."""

import itertools
import math
from statistics import mean

import pytest
import torch

from demo.losses import SegmentationLoss
from devicesafe import assert_device_safe

IGNORED = -1
PIXELS = list(itertools.product(range(3), range(4)))


def prediction_and_target(batch=3):
    """Two foreground classes, in images of 3 x 4. The first image is ignored entirely."""
    torch.manual_seed(0)
    logits, distance = 9 * torch.randn(batch, 3, 3, 4), 12 * torch.randn(batch, 2, 3, 4)
    existence = torch.randn(batch, 2)
    mask = torch.randint(IGNORED, 3, (batch, 3, 4))
    mask[0] = IGNORED
    true_distance, exists = 16 * torch.rand(batch, 2, 3, 4), torch.randint(2, (batch, 2)).float()
    return (logits, distance, existence), (mask, true_distance, exists)


def kl_divergence(p, q):
    pairs = [(max(a, 1e-6), max(b, 1e-6)) for a, b in ((p, q), (1 - p, 1 - q))]
    return sum(a * math.log(a / b) for a, b in pairs)


def loss_of_one_image(logits, distance, existence, mask, true_distance, exists, class_weights):
    weighted_entropy = total_weight = 0
    squared_errors, divergences = [], []
    for y, x in PIXELS:
        odds = [math.exp(channel[y][x]) for channel in logits]
        probabilities = [value / sum(odds) for value in odds]
        label = mask[y][x]
        if label != IGNORED:
            weighted_entropy -= class_weights[label] * math.log(probabilities[label])
            total_weight += class_weights[label]
        for k in range(2):
            squared_errors.append((distance[k][y][x] - true_distance[k][y][x]) ** 2)
            p = min(max(distance[k][y][x], 0), 16) / 16
            divergences.append(kl_divergence(p, probabilities[k + 1]))
    cross_entropy = weighted_entropy / total_weight if total_weight else 0
    existence_errors = [
        math.log(1 + math.exp(-logit if flag else logit))
        for logit, flag in zip(existence, exists, strict=True)
    ]
    return (
        cross_entropy + mean(squared_errors) + 0.1 * mean(existence_errors) + 10 * mean(divergences)
    )


@pytest.mark.parametrize("weights", [None, [0.5, 2, 3]])
def test_it_equals_the_formula_on_every_call(weights):
    prediction, target = prediction_and_target()
    images = zip(*(tensor.tolist() for tensor in (*prediction, *target)), strict=True)
    expected = mean(loss_of_one_image(*image, weights or [1, 1, 1]) for image in images)
    loss, in_float64 = SegmentationLoss(weights), [part.double() for part in prediction]
    for _ in range(2):
        assert loss(in_float64, target).item() == pytest.approx(expected)
        assert loss(prediction, target).item() == pytest.approx(expected, rel=1e-4)


def test_the_distance_is_trained_by_its_own_error_alone():
    (logits, distance, existence), target = prediction_and_target()
    SegmentationLoss()((logits, distance.requires_grad_(), existence), target).backward()
    torch.testing.assert_close(distance.grad, 2 * (distance - target[1]) / distance.numel())


def test_it_is_device_safe():
    assert_device_safe(lambda: SegmentationLoss([1, 2, 3]), lambda: prediction_and_target(4))
