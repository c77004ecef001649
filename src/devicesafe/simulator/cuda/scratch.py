"""Estimates the temporary memory of CUDA kernels, where it is comparable to their operands."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..accounts import Allocation
from ..ops.operation import Operation
from ..simulation import CPU, simulations
from .runtime import GPU_PROPERTIES

# From ATen/native/cuda/Reduce.cuh.
BLOCK_THREADS = 512
FEWEST_VALUES, MOST_VALUES = 16, 256  # values summed by one thread


def count(call: Operation, outputs: list[Tensor], device_id: int) -> None:
    """Allocates and frees the op's temporary memory, which may set a peak or run out of memory."""
    if device_id != CPU and call.name in SIZES and (size := SIZES[call.name](call, outputs)):
        Allocation(simulations[-1].use(device_id), size)


def _partial_sums(call: Operation, outputs: list[Tensor]) -> int:
    """The bytes for a sum over many rows, such as a bias's gradient, split over thread blocks."""
    source, columns, dims = call.inputs[0], outputs[0].numel(), call.argument("dim")
    is_dense = source.layout is torch.strided and not source.is_nested
    if not (dims and is_dense and source.numel() and columns > 1):
        return 0
    if any(source.stride(dim) == 1 and source.size(dim) > 1 for dim in dims):
        return 0  # a sum along contiguous memory needs only one number per block
    rows, vector = source.numel() // columns, math.gcd(columns, 4)
    threads = BLOCK_THREADS // vector
    width = min(1 << (columns // vector).bit_length() - 1, GPU_PROPERTIES["warp_size"])
    height = threads // width
    values = math.ceil(rows / height)
    across = math.ceil(columns / vector / width)
    resident = (
        GPU_PROPERTIES["multi_processor_count"]
        * GPU_PROPERTIES["max_threads_per_multi_processor"]
        // threads
    )
    if values < MOST_VALUES or across > resident:
        return 0
    down = min(math.ceil(resident / across), math.ceil(values / FEWEST_VALUES))
    down = max(down, math.ceil(values / MOST_VALUES))
    return max(outputs[0].itemsize, 4) * columns * down * width * vector


def _unfolded_image(call: Operation, outputs: list[Tensor]) -> int:
    """The bytes of the im2col buffer of a convolution without cuDNN. cuDNN's own are unknown."""
    weight = call.argument("weight")
    if torch.backends.cudnn.enabled or math.prod(weight.shape[2:]) == 1:
        return 0
    result = call.args[0] if call.name.endswith("backward") else outputs[0]
    image = call.argument("input") if call.argument("transposed") else result
    return math.prod((*weight.shape[1:], *image.shape[2:], weight.itemsize))


SIZES: dict[str, Callable[[Operation, list[Tensor]], int]] = {
    "sum": _partial_sums,
    "mean": _partial_sums,
    "convolution": _unfolded_image,
    "convolution_backward": _unfolded_image,
}
