import itertools

import pytest
import torch

from demo.losses import FusedGradientLoss, GradientLoss, WeightedSum

BOTH = [GradientLoss(2), FusedGradientLoss()]


def by_the_formula(prediction, target):
    def step(z, at, to):
        return (z[to] if to[2] < z.size(2) and to[3] < z.size(3) else 0) - z[at]

    total = 0
    for b, c, i, j in itertools.product(*map(range, target.shape)):
        for to in ((b, c, i, j + 1), (b, c, i + 1, j)):
            total += (
                step(target, (b, c, i, j), to).abs() - step(prediction, (b, c, i, j), to).abs()
            ).abs()
    return total / target.numel()


def pictures(height, width, dtype=torch.float64):
    """Eighths are exact in every dtype, and give many ties, where the gradient must be zero."""
    torch.manual_seed(0)
    return [
        (torch.randint(-4, 5, (2, 2, height, width)) / 8).to(dtype).requires_grad_() for _ in "pt"
    ]


def value_and_gradients(loss, pair):
    value = loss(*pair)
    return [z.double() for z in (value, *torch.autograd.grad(3 * value, pair))]


@pytest.mark.parametrize("loss", BOTH)
@pytest.mark.parametrize("size", [(1, 1), (1, 5), (5, 1), (4, 6)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_value_and_both_gradients(loss, size, dtype):
    expected = value_and_gradients(by_the_formula, pictures(*size))
    eps = torch.finfo(dtype).eps
    assert loss(*pictures(*size, dtype)).dtype == dtype
    torch.testing.assert_close(
        value_and_gradients(loss, pictures(*size, dtype)), expected, rtol=4 * eps, atol=eps
    )


@pytest.mark.parametrize("side", [0, 1])
def test_fused_with_one_argument_trained_and_in_another_layout(side):
    pair = [z.detach().contiguous(memory_format=torch.channels_last) for z in pictures(4, 6)]
    pair[side].requires_grad_()
    ours, theirs = (torch.autograd.grad(loss(*pair), pair[side]) for loss in BOTH)
    torch.testing.assert_close(ours, theirs)


def test_fused_over_several_blocks_and_in_16_bits():
    prediction, target = 4 * torch.rand(2, 9, 2, 200, 200)
    expected = BOTH[0](prediction, target).item()
    pair = prediction.double().requires_grad_(), target.double().requires_grad_()
    torch.testing.assert_close(*(value_and_gradients(loss, pair) for loss in BOTH))
    assert BOTH[1](prediction.half(), target.half()).item() == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("loss", BOTH)
def test_under_autocast(loss):
    expected = value_and_gradients(by_the_formula, pictures(4, 6))
    with torch.autocast("cpu", torch.bfloat16):
        found = value_and_gradients(
            lambda p, t: loss(p.bfloat16(), t), pictures(4, 6, torch.float32)
        )
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.001)


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
@pytest.mark.parametrize("size", [(1, 5), (4, 6)])
def test_fused_compiles_whole(backend, size):
    compiled = torch.compile(FusedGradientLoss(), backend=backend, fullgraph=True)
    expected = value_and_gradients(by_the_formula, pictures(*size))
    torch.testing.assert_close(value_and_gradients(compiled, pictures(*size)), expected)


def test_fused_backward_can_run_twice():
    value = FusedGradientLoss()(*(pair := pictures(4, 6)))
    first = torch.autograd.grad(value, pair, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(value, pair), first)


def test_fused_keeps_one_byte_a_pixel_for_backward():
    prediction, target = pictures(4, 6)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda z: kept.append(z.nbytes), lambda z: z):
        FusedGradientLoss()(prediction, target.detach())
    assert sum(kept) == prediction.numel()


@pytest.mark.parametrize("loss", BOTH)
def test_mismatched_shapes_are_refused(loss):
    with pytest.raises(ValueError, match=r"\[2, 2, 4, 4\] and \[1, 2, 4, 4\]"):
        loss(torch.rand(2, 2, 4, 4), torch.rand(1, 2, 4, 4))


def test_weighted_sum():
    terms = {"l1": torch.nn.L1Loss(), "l2": torch.nn.MSELoss(), "off": None}
    values = WeightedSum(terms, {"l2": 0.5})(torch.tensor([3.0]), torch.tensor([0.0]))
    assert values == {"loss": 7.5, "l1": 3, "l2": 9}
    with pytest.raises(ValueError, match="Did you mean off"):
        WeightedSum(terms, {"of": 1})
