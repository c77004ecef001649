import pytest
import torch

from {{ cookiecutter.project_slug }} import losses


def example(name):
    if not hasattr(losses, name):
        pytest.skip(f"{name} has been deleted")
    return getattr(losses, name)()


@pytest.mark.parametrize("name", ["GradientLoss", "FusedGradientLoss"])
def test_a_brightness_shift_costs_only_at_the_padded_edges(name):
    image = torch.rand(2, 3, 64, 64)
    assert example(name)(image + 0.1, image).item() == pytest.approx(0.1 * 2 / 64, rel=1e-3)


def test_fused_loss_has_the_same_value_and_gradients():
    pair = [torch.randn(2, 3, 5, 7, requires_grad=True) for _ in range(2)]
    plain, fused = example("GradientLoss")(*pair), example("FusedGradientLoss")(*pair)
    torch.testing.assert_close(fused, plain)
    torch.testing.assert_close(torch.autograd.grad(fused, pair), torch.autograd.grad(plain, pair))
