"""Chooses the backend of scaled_dot_product_attention as CUDA does, and calls its op."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda as backends
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...errors import DeviceError
from ..placement import device_of
from ..simulation import CPU
from . import autocast

HALF_PRECISION = (torch.float16, torch.bfloat16)
PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
DEFAULTS: dict[str, Any] = {
    "attn_mask": None,
    "dropout_p": 0.0,
    "is_causal": False,
    "scale": None,
    "enable_gqa": False,
}


def attend(func: Callable, *args: Any, **kwargs: Any) -> Tensor:
    given = DEFAULTS | dict(zip(PARAMETERS, args, strict=False)) | kwargs
    if torch.is_autocast_enabled("cuda"):
        dtype = torch.get_autocast_dtype("cuda")
        given = {name: autocast.cast(value, dtype) for name, value in given.items()}
    call = SimpleNamespace(**given)
    is_fused = fits_flash(call) or fits_efficient(call) or fits_cudnn(call)
    if not is_fused:
        if not backends.math_sdp_enabled():
            raise DeviceError("No available kernel. Aborting execution.", "attention")
    elif call.attn_mask is not None and call.attn_mask.dtype not in (torch.bool, call.query.dtype):
        message = "invalid dtype for bias - should match query's dtype"
        raise DeviceError(message, "dtype_mix", [call.attn_mask, call.query])
    if call.attn_mask is not None and call.is_causal:
        raise DeviceError("Explicit attn_mask should not be set when is_causal=True", "attention")
    if is_fused and _is_regular(call):
        return _fused(call)
    if backends.math_sdp_enabled():
        return func(**given)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        return func(**given)


def _is_regular(call: Any) -> bool:
    """Whether the operands' shapes and dtypes fit a fused kernel without broadcasting."""
    query, key, value, mask = call.query, call.key, call.value, call.attn_mask
    if any(t.is_nested or t.dim() != 4 or t.dtype != query.dtype for t in (query, key, value)):
        return False
    is_grouped = call.enable_gqa and fits_flash(call) and query.size(1) % key.size(1) == 0
    return (
        key.shape[:3] == value.shape[:3]
        and (query.size(0), query.size(3)) == (key.size(0), key.size(3))
        and (query.size(1) == key.size(1) or is_grouped)
        and (mask is None or mask.dim() >= 2)
        and 0 <= call.dropout_p < 1
    )


def _fused(call: Any) -> Tensor:
    """Calls CUDA's own op, which keeps no attention matrix and which DTensor can shard."""
    operands, mask = (call.query, call.key, call.value), call.attn_mask
    options = {"dropout_p": call.dropout_p, "is_causal": call.is_causal, "scale": call.scale}
    if fits_flash(call):
        return torch.ops.aten._scaled_dot_product_flash_attention(*operands, **options)[0]
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=call.query.dtype).masked_fill(~mask, -torch.inf)
        mask = mask.expand(*call.query.shape[:3], call.key.size(2))
    efficient = torch.ops.aten._scaled_dot_product_efficient_attention
    return efficient(*operands, mask, True, **options)[0]


def fits_flash(call: Any, debug: bool = False) -> bool:
    if not (backends.flash_sdp_enabled() and _fits_fused(call)) or call.attn_mask is not None:
        return False
    query, key, value = call.query, call.key, call.value
    if call.is_causal and query.size(-2) != key.size(-2):
        return False
    return query.dtype in HALF_PRECISION and query.size(-1) == value.size(-1) <= 256


def fits_efficient(call: Any, debug: bool = False) -> bool:
    if not (backends.mem_efficient_sdp_enabled() and _fits_fused(call)):
        return False
    rows = (tensor.size(-1) * tensor.itemsize for tensor in (call.query, call.value))
    return call.query.dtype in (*HALF_PRECISION, torch.float32) and all(
        row % 16 == 0 for row in rows
    )


def fits_cudnn(call: Any, debug: bool = False) -> bool:
    if not (backends.cudnn_sdp_enabled() and torch.backends.cudnn.enabled and _fits_fused(call)):
        return False
    sizes = call.query.size(-1), call.value.size(-1)
    return call.query.dtype in HALF_PRECISION and all(
        size <= 128 and size % 8 == 0 for size in sizes
    )


def _fits_fused(call: Any) -> bool:
    tensors = call.query, call.key, call.value
    if call.query.is_nested:
        return True  # their sizes are not simulated
    return all(
        device_of(t) != CPU
        and t.dim() in (3, 4)
        and t.numel()
        and (t.stride(-1) == 1 or t.size(-1) == 1)
        for t in tensors
    )
