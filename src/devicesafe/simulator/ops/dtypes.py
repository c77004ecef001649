"""Enforces the dtypes of CUDA's kernels. Where the CPU lacks one, it computes in a wider dtype."""

import re
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ...blame import pass_on
from ...errors import DeviceError, MissingKernel, unsupported
from ..placement import tensors_in
from .kernels import KERNELS
from .operation import Operation
from .tables import EXTRA_DTYPES, MISSING_DTYPES, REFUSED_MIXES

WIDER = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.complex32: torch.complex64,
}
# Most processors take ten to a hundred times as long for these in 16 bits.
SLOW = {
    *("convolution", "convolution_backward", "mm", "addmm", "bmm", "baddbmm", "addbmm", "mv"),
    *("addmv", "_addmm_activation", "mkldnn_rnn_layer", "mkldnn_rnn_layer_backward", "_trilinear"),
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention_for_cpu_backward",
}
NO_CPU_DTYPE = re.compile(r"not implemented for '(Half|BFloat16|ComplexHalf)'")
NO_CPU_KERNEL = re.compile(r"from the '\w*CPU' backend|not implemented for 'Float[48]")


def check(call: Operation) -> None:
    if not call.inputs or _starts_no_kernel(call):
        return
    if call.name in MISSING_DTYPES and (dtype := _kernel_dtype(call)) in MISSING_DTYPES[call.name]:
        raise MissingKernel(f'"{call.name}_cuda" not implemented for {dtype}', "no_kernel")
    first = call.inputs[0]
    for mix in REFUSED_MIXES.get(call.name, ()):
        name, odd = mix.split(":")
        other = call.argument(name)
        if isinstance(other, Tensor) and other.dtype != first.dtype and first.is_floating_point():
            wider = other.is_floating_point() and other.itemsize > first.itemsize
            if wider == (odd == "float32"):
                message = f"{call.name} expected {first.dtype} for `{name}` but found {other.dtype}"
                raise DeviceError(message, "dtype_mix", [other, first])


def run(call: Operation) -> Any:
    kernel = KERNELS.get(call.name, call.op)
    if call.name in SLOW and (out_dtype := call.argument("out_dtype")):  # only CUDA has this form
        operands = (arg.float() for arg in call.args if isinstance(arg, Tensor))
        return pass_on(call.op.overloadpacket, *operands, **call.kwargs).to(out_dtype)
    if "batch_norm" in call.name and call.name not in KERNELS and call.inputs[0].dtype in WIDER:
        return _widened(kernel, call, call.inputs[0].dtype)  # CUDA's statistics are float32
    if call.name in SLOW or call.name in EXTRA_DTYPES:
        dtype = _kernel_dtype(call)
        if dtype in EXTRA_DTYPES.get(call.name, ()) and call.name not in KERNELS:
            return _widened(kernel, call, dtype, {dtype: torch.float64})
        # logsumexp is the float32 record that attention keeps for its backward pass.
        inputs = (t for t in call.inputs if t is not call.argument("logsumexp"))
        floating = {tensor.dtype for tensor in inputs if tensor.is_floating_point()}
        if call.name in SLOW and len(floating) == 1 and dtype in WIDER:
            return _widened(kernel, call, dtype)
    try:
        return pass_on(kernel, *call.args, **call.kwargs)
    except RuntimeError as error:
        if missing := NO_CPU_KERNEL.search(str(error)):
            unsupported(f"{call.op}, for lack of a CPU kernel ({missing[0]})")
        if not NO_CPU_DTYPE.search(str(error)):
            raise
        if call.inputs and _kernel_dtype(call) in MISSING_DTYPES.get(call.name, ()):
            raise  # an empty operand has let it pass the check
    return _widened(kernel, call, _kernel_dtype(call))


def _starts_no_kernel(call: Operation) -> bool:
    """Whether an operand is empty, so that the op returns before it checks the dtype."""
    return not all(map(Tensor.numel, call.inputs[:2])) and torch.Tag.pointwise not in call.op.tags


def _kernel_dtype(call: Operation) -> torch.dtype:
    """The dtype that selects the kernel."""
    if isinstance(dtype := call.argument("dtype"), torch.dtype):
        return dtype
    if torch.Tag.pointwise not in call.op.tags or call.name.endswith("_backward"):
        return call.inputs[0].dtype
    operands = [a for a in call.args if isinstance(a, Tensor | int | float | complex)]
    first = max(call.inputs, key=lambda t: (t.is_complex(), t.is_floating_point(), bool(t.dim())))
    promoted = (torch.result_type(first, operand) for operand in operands)
    return max(promoted, key=lambda d: (d.is_complex, d.is_floating_point, d.itemsize))


def _widened(kernel: Any, call: Operation, dtype: torch.dtype, wider: dict = WIDER) -> Any:
    """Runs the op in wider dtypes, and rounds its results to those that CUDA would give."""
    copies: dict[int, Tensor] = {}
    indices = call.argument("indices")
    # BatchNorm changes its running statistics, although not every schema of it says so.
    running = map(call.argument, () if "backward" in call.name else ("running_mean", "running_var"))

    def widen(value: Any) -> Any:
        if isinstance(value, Tensor) and value.dtype in wider and value is not indices:
            return copies.setdefault(id(value), value.to(wider[value.dtype]))
        return wider.get(value, value) if isinstance(value, torch.dtype) else value

    args, kwargs = tree_map(widen, (call.args, call.kwargs))
    result = pass_on(kernel, *args, **kwargs)
    originals = {}
    for tensor in tensors_in((*call.written, *running)):
        if (copy := copies.get(id(tensor))) is not None:
            originals[id(copy)] = (
                tensor if tensor.shape == copy.shape else tensor.resize_(copy.shape)
            ).copy_(copy)
    narrower = {wider[dtype]: dtype} if dtype in wider else {}
    if dtype in (torch.float16, torch.complex32):
        narrower |= {torch.float32: torch.float16, torch.complex64: torch.complex32}
    has_statistics = "batch_norm" in call.name or call.name.endswith("attention_for_cpu")
    kept = list(tensors_in((result,)))[1:] if has_statistics else []

    def narrow(value: Any) -> Any:
        if not isinstance(value, Tensor) or any(value is t for t in (*kept, *call.written)):
            return value
        return originals.get(id(value), value.to(narrower.get(value.dtype, value.dtype)))

    return tree_map(narrow, result)
