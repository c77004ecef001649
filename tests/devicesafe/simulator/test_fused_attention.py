"""The CPU forms of CUDA's attention kernels compute what torch's plain attention does."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attend

from devicesafe import virtual_gpus

pytestmark = pytest.mark.usefixtures("seeded_gpu")


@pytest.fixture
def seeded_gpu():
    with virtual_gpus(1):
        torch.manual_seed(0)
        yield


MASKS = {
    "learned": lambda: torch.randn(4, 5, 5),
    "boolean": lambda: torch.ones(5, 5).triu(1) > 0,
}


def output_and_gradients(operands, upstream, device, dtype, options):
    def copy(tensor):
        if tensor.is_floating_point():
            return tensor.to(device, dtype, copy=True).requires_grad_()
        return tensor.to(device)

    copies = [copy(operand) for operand in operands]
    output = attend(*copies, **options)
    output.backward(upstream.to(output))
    return [output, *(tensor.grad for tensor in copies if tensor.requires_grad)]


@pytest.mark.parametrize(
    ("dtype", "key_heads", "mask", "options", "kernel"),
    [
        (torch.float32, 4, None, {"is_causal": True, "scale": 0.7}, "Efficient"),
        (torch.float32, 4, "learned", {}, "Efficient"),
        (torch.float16, 4, "boolean", {}, "Efficient"),
        (torch.float16, 2, None, {"is_causal": True, "enable_gqa": True}, "Flash"),
    ],
)
def test_values_and_gradients_match_the_cpu(dtype, key_heads, mask, options, kernel):
    operands = [torch.randn(2, heads, 5, 8) for heads in (4, key_heads, key_heads)]
    if mask:
        operands.append(MASKS[mask]())
    upstream = torch.randn(2, 4, 5, 8)
    expected = output_and_gradients(operands, upstream, "cpu", torch.float32, options)
    found = output_and_gradients(operands, upstream, "cuda", dtype, options)
    assert f"{kernel}AttentionBackward" in found[0].grad_fn.name()
    tolerance = 1e-5 if dtype == torch.float32 else 1e-2
    torch.testing.assert_close(
        found, expected, atol=tolerance, rtol=0, check_device=False, check_dtype=False
    )


def test_backward_drops_the_weights_that_forward_dropped():
    query = torch.zeros(2, 1, 8, 8, device="cuda")
    value = torch.eye(8, device="cuda").repeat(2, 1, 1, 1).requires_grad_()
    on_cpu = torch.get_rng_state()
    weights = attend(query, query, value, dropout_p=0.5)
    assert torch.get_rng_state().equal(on_cpu)
    assert weights.unique().tolist() == [0, 2 / 8]
    assert not weights.equal(attend(query, query, value, dropout_p=0.5))
    state = torch.cuda.get_rng_state()
    weights.backward(value.detach())
    assert value.grad.equal(weights.mT)
    assert torch.cuda.get_rng_state().equal(state)
