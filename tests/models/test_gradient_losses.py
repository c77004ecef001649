import itertools

import pytest
import torch

from demo.losses import FusedGradientLoss, GradientLoss, WeightedSum
from devicesafe import assert_device_safe

PLAIN, FUSED = GradientLoss(2), FusedGradientLoss()
BOTH = [PLAIN, FUSED]


def by_the_formula(prediction, target):
    def edge(images, pixel, neighbour):
        inside = neighbour[2] < images.size(2) and neighbour[3] < images.size(3)
        return ((images[neighbour] if inside else 0) - images[pixel]).abs()

    total = 0
    for pixel in itertools.product(*map(range, target.shape)):
        image, channel, y, x = pixel
        for neighbour in ((image, channel, y, x + 1), (image, channel, y + 1, x)):
            total += (edge(target, pixel, neighbour) - edge(prediction, pixel, neighbour)).abs()
    return total / target.numel()


def image_pair(height, width, dtype=torch.float64):
    """Eighths are exact in every dtype, and give many ties, where the gradient must be zero."""
    torch.manual_seed(0)
    eighths = [torch.randint(-4, 5, (2, 2, height, width)) / 8 for _ in range(2)]
    return [images.to(dtype).requires_grad_() for images in eighths]


def value_and_gradients(loss, pair):
    value = loss(*pair)
    return [z.double() for z in (value, *torch.autograd.grad(3 * value, pair))]


@pytest.mark.parametrize("loss", BOTH)
@pytest.mark.parametrize("size", [(1, 1), (1, 5), (5, 1), (4, 6)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_value_and_both_gradients(loss, size, dtype):
    expected = value_and_gradients(by_the_formula, image_pair(*size))
    eps = torch.finfo(dtype).eps
    assert loss(*image_pair(*size, dtype)).dtype == dtype
    torch.testing.assert_close(
        value_and_gradients(loss, image_pair(*size, dtype)), expected, rtol=4 * eps, atol=eps
    )


@pytest.mark.parametrize("side", [0, 1])
def test_fused_with_one_argument_trained_and_in_another_layout(side):
    pair = [z.detach().contiguous(memory_format=torch.channels_last) for z in image_pair(4, 6)]
    pair[side].requires_grad_()
    ours, theirs = (torch.autograd.grad(loss(*pair), pair[side]) for loss in BOTH)
    torch.testing.assert_close(ours, theirs)


def test_fused_over_several_blocks_and_in_16_bits():
    prediction, target = 4 * torch.rand(2, 9, 2, 200, 200)
    expected = PLAIN(prediction, target).item()
    pair = prediction.double().requires_grad_(), target.double().requires_grad_()
    torch.testing.assert_close(*(value_and_gradients(loss, pair) for loss in BOTH))
    assert FUSED(prediction.half(), target.half()).item() == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("loss", BOTH)
def test_under_autocast(loss):
    expected = value_and_gradients(by_the_formula, image_pair(4, 6))
    with torch.autocast("cpu", torch.bfloat16):
        found = value_and_gradients(
            lambda p, t: loss(p.bfloat16(), t), image_pair(4, 6, torch.float32)
        )
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.001)


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
@pytest.mark.parametrize("size", [(1, 5), (4, 6)])
def test_fused_compiles_whole(backend, size):
    compiled = torch.compile(FusedGradientLoss(), backend=backend, fullgraph=True)
    expected = value_and_gradients(by_the_formula, image_pair(*size))
    torch.testing.assert_close(value_and_gradients(compiled, image_pair(*size)), expected)


def test_fused_backward_can_run_twice():
    pair = image_pair(4, 6)
    value = FUSED(*pair)
    first = torch.autograd.grad(value, pair, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(value, pair), first)


def test_fused_keeps_one_byte_a_pixel_for_backward():
    prediction, target = image_pair(4, 6)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda z: kept.append(z.nbytes), lambda z: z):
        FusedGradientLoss()(prediction, target.detach())
    assert sum(kept) == prediction.numel()


@pytest.mark.parametrize("loss", BOTH)
def test_mismatched_shapes_are_refused(loss):
    with pytest.raises(ValueError, match=r"\[2, 2, 4, 4\] and \[1, 2, 4, 4\]"):
        loss(torch.rand(2, 2, 4, 4), torch.rand(1, 2, 4, 4))


def test_fused_is_device_safe():
    def make_inputs():
        return tuple(torch.rand(4, 3, 8, 8, requires_grad=True) for _ in range(2))

    assert_device_safe(FusedGradientLoss, make_inputs)


def test_weighted_sum():
    terms = {"l1": torch.nn.L1Loss(), "l2": torch.nn.MSELoss(), "off": None}
    values = WeightedSum(terms, {"l2": 0.5})(torch.tensor([3.0]), torch.tensor([0.0]))
    assert values == {"loss": 7.5, "l1": 3, "l2": 9}
    with pytest.raises(ValueError, match="Did you mean off"):
        WeightedSum(terms, {"of": 1})
