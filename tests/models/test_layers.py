"""The example layers and the U-Net."""

import pytest
import torch

from demo import models
from devicesafe import assert_device_safe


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
    output = layer(torch.tensor([10.0, 1]))
    output.sum().backward()
    assert output.tolist() == [10, 34]
    assert [w.grad.tolist() for w in layer.parameters()] == [[[10, 0], [10, 1]]]


def test_append_coordinates():
    output = models.AppendCoordinates()(torch.zeros(1, 1, 2, 3, dtype=torch.float16))
    assert output.dtype == torch.float16
    assert output[0, 1:].tolist() == [[[-1, -1, -1], [1, 1, 1]], [[-1, 0, 1], [-1, 0, 1]]]


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (37, 22)])
def test_unet_takes_any_size(size):
    assert models.UNet(3, 5)(torch.rand(2, 3, *size)).shape == (2, 5, *size)


LAYERS = {
    "PreviousDifference": lambda: models.PreviousDifference(3),
    "MaskedLinear": lambda: models.MaskedLinear(8),
    "AppendCoordinates": models.AppendCoordinates,
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer_is_device_safe(name):
    assert_device_safe(LAYERS[name], lambda: (torch.rand(4, 3, 8, 8, requires_grad=True),))
