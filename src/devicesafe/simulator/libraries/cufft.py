"""16-bit Fourier transforms, which cuFFT supports for powers of two and the CPU not at all."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...errors import DeviceError
from ..ops.dtypes import WIDER
from ..ops.operation import Operation
from ..simulation import temporarily, thread


def is_transform(name: str) -> bool:
    return name == "stft" or (name.startswith("fft_") and not name.endswith(("shift", "freq")))


def transform(func: Callable, *args: Any, **kwargs: Any) -> Tensor:
    signal = args[0] if args else kwargs["input"]
    if signal.dtype not in WIDER or kwargs.get("out") is not None:
        return func(*args, **kwargs)
    # torch applies CUDA's choice of dtypes to meta tensors too.
    meta_args, meta_kwargs = tree_map_only(Tensor, lambda t: t.to("meta"), (args, kwargs))
    try:
        dtype = func(*meta_args, **meta_kwargs).dtype
    except RuntimeError as error:
        raise DeviceError(str(error), "no_kernel" if "dtype" in str(error) else "other") from None
    args, kwargs = tree_map_only(Tensor, lambda t: t.to(WIDER.get(t.dtype)), (args, kwargs))
    with temporarily(thread, "in_16_bit_fft", dtype in WIDER):
        return func(*args, **kwargs).to(dtype)


def check_sizes(call: Operation) -> None:
    if call.name not in ("_fft_r2c", "_fft_c2c", "_fft_c2r"):
        return
    sizes = [call.inputs[0].size(dim) for dim in call.argument("dim")]
    sizes[-1] = call.argument("last_dim_size") or sizes[-1]
    if any(size.bit_count() != 1 for size in sizes):
        raise DeviceError(
            "cuFFT only supports dimensions whose sizes are powers of two when computing in half "
            f"precision, but got a signal size of {sizes}",
            "fft_size",
        )
