"""Which devices an op's operands may be on, and where its result is."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...errors import DeviceError, MissingKernel
from ..placement import device_of, tensors_in
from ..simulation import CPU, GuessedDevice, device_name, is_known, simulations, thread
from .operation import Operation
from .tables import ANY_DEVICE, CPU_ONLY, CPU_SCALARS


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Ops that accept any mix of devices. The extra ones read only a shape or a number.
ANY_MIX = ANY_DEVICE | _ops("""fill set is_same_size is_set_to _has_same_storage_numel
    _new_zeros_with_same_feature_meta""")
FETCH_SCALARS = _ops("where masked_fill")
NO_CUDA_KERNEL = CPU_ONLY | _ops("to_mkldnn _sparse_mm_reduce_impl")
CPU_INDICES_ALLOWED = _ops("index _unsafe_index index_put _index_put_impl _unsafe_index_put")
# The host needs a value, or the result's size, before it can go on.
SYNCHRONISING = _ops("""_local_scalar_dense equal allclose nonzero masked_select bincount _unique
    _unique2 unique_dim unique_consecutive _linalg_check_errors""")


def result_device(call: Operation) -> int:
    name, args, inputs = call.name, call.args, call.inputs
    first = device_of(inputs[0])
    if name == "index_fill":  # `x[index] = 1.0` can arrive in this form
        return first if thread.call_device is not None else common_device(name, inputs[:2])
    if name in ("linspace", "logspace") and thread.call_device is not None:
        return thread.call_device
    if name in ANY_MIX:
        return device_of(inputs[1]) if type(first) is GuessedDevice and name == "copy" else first
    if name in CPU_INDICES_ALLOWED:
        values = [v for v in tensors_in(args[2:]) if v.dim() or type(first) is GuessedDevice]
        # An assignment accepts indices on any device. A look-up accepts only its own and the CPU.
        indices = [i for i in tensors_in(args[1]) if device_of(i) != CPU and "put" not in name]
        return common_device(name, [inputs[0], *values, *indices])
    if name == "_pack_padded_sequence":
        if device_of(inputs[1]) != CPU:
            message = "'lengths' argument should be a 1D CPU int64 tensor, but got one on "
            raise DeviceError(
                message + device_name(device_of(inputs[1])), "cpu_argument", inputs[1:]
            )
        return first
    if name in FETCH_SCALARS and first != CPU:  # their scalars may be on any device
        return common_device(
            name, [inputs[0], *(t for t in inputs if t.dim() or t is call.argument("mask"))]
        )
    if len(inputs) == 1:
        device_id = first
    elif thread.call_device is None and not any(map(Tensor.dim, inputs)):
        device_id = max(map(device_of, inputs))  # autograd moves a gradient that has no dimensions
    elif call.op.namespace == "aten":
        allowed = tensors_in(map(call.argument, CPU_SCALARS.get(name, ["lr"])))  # fused optimizers
        device_id = common_device(name, inputs, _without(list(allowed), call.written))
    else:  # another library's op, about which nothing is known
        device_id = common_device(name, inputs, _without(inputs, call.written))
    if device_id != CPU and (name in NO_CUDA_KERNEL or call.op.namespace == "quantized"):
        raise MissingKernel(f"{name} is only implemented on CPU tensors", "cpu_only")
    if (
        device_id != CPU
        and name == "linalg_lstsq"
        and call.argument("driver") not in (None, "gels")
    ):
        raise DeviceError("lstsq: `driver` other than `gels` is not supported on CUDA", "cpu_only")
    return device_id


def foreach_devices(call: Operation) -> list[int]:
    """The device at each position of a foreach op's lists, checked by the plain op's rules."""
    plain = call.name.removeprefix("_foreach_")
    lists = [
        a for a in call.args if isinstance(a, list | tuple) and any(True for _ in tensors_in(a))
    ]
    shared = [a for a in call.args if isinstance(a, Tensor) and not a.dim()]
    device_ids = []
    for row in zip(*lists, strict=False):
        operands = row[:1] if plain in ANY_MIX else (*row, *shared)
        scalars = _without(row, call.written) if plain in CPU_SCALARS else []
        device_ids.append(common_device(call.name, operands, [*scalars, *shared]))
    return device_ids


def common_device(name: str, operands: Sequence[Tensor], scalars: Sequence[Tensor] = ()) -> int:
    """The device that all operands share, or CUDA's error.

    Those in `scalars` may be CPU scalars.
    """
    tags = [device_of(operand) for operand in operands]
    known = [
        (operand, index)
        for operand, index in zip(operands, tags, strict=True)
        if is_known(index)
        and (index != CPU or operand.dim() or not any(operand is other for other in scalars))
    ]
    devices = list(dict.fromkeys(index for _, index in known))
    if len(devices) <= 1:
        return devices[0] if devices else next((i for i in tags if type(i) is GuessedDevice), CPU)
    error = DeviceError(
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"{' and '.join(map(device_name, devices))}! (in {name})",
        "mix",
        [operand for operand, _ in known],
    )
    on_mix = simulations[-1].on_mix
    if on_mix is None:
        raise error
    on_mix(error)
    return max(devices)


def synchronises_host(call: Operation, device_id: int) -> bool:
    name, args = call.name, call.args
    if name == "copy" and isinstance(args[1], Tensor):
        return (device_id == CPU) != (device_of(args[1]) == CPU) and not call.argument(
            "non_blocking"
        )
    if device_id == CPU:
        return False
    if name in CPU_INDICES_ALLOWED:
        indices = list(tensors_in(args[1]))
        masked = any(index.dtype == torch.bool for index in indices)
        if masked and "put" in name and len(indices) == 1 and args[2].dim() == 0:
            masked = False  # CUDA turns this into masked_fill
        return masked or any(device_of(index) == CPU for index in indices)
    if name == "repeat_interleave":
        return call.argument("output_size") is None
    return name in SYNCHRONISING


def _without(tensors: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
    excluded = set(map(id, others))
    return [tensor for tensor in tensors if id(tensor) not in excluded]
