"""CUDA's rules for each op, applied below autograd so that they hold in backward too."""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..errors import DeviceError, DeviceTypeError, unsupported
from ..places import owner, stack
from .distributed import check_collective
from .kernels import KERNELS
from .placement import (
    CPU,
    TAG,
    Guess,
    device_name,
    holder,
    simulations,
    synchronise,
    tag,
    tensors_in,
    thread,
    where,
)


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


# The general rule: operands share a device, but a CPU tensor with no dimensions may join in.
ANY_MIX = _ops("""copy copy_ _foreach_copy_ fill fill_ index_fill index_fill_ set_ resize_as_
    is_same_size is_set_to _has_same_storage_numel _new_zeros_with_same_feature_meta""")
NO_CPU_SCALARS = _ops("cat stack equal embedding index_select gather")
CPU_INDICES_ALLOWED = _ops("""index _unsafe_index index_put index_put_ _index_put_impl_
    _unsafe_index_put""")
NO_INTEGERS = _ops("mm addmm addmm_ bmm baddbmm addbmm mv addmv dot vdot convolution")
# The host needs a value, or the result's size, before it can go on.
SYNCHRONISING = _ops("""_local_scalar_dense equal allclose nonzero masked_select bincount _unique
    _unique2 unique_dim unique_consecutive _linalg_check_errors""")

NO_CPU_KERNEL = re.compile(r"from the '\w*CPU' backend|not implemented for '(Half|BFloat16)'")

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class Rules(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and the guard would slow every op

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        with torch._C.DisableTorchFunction():
            if not simulations:  # a thread may outlive the block
                return op(*args, **(kwargs or {}))
            if torch.is_inference_mode_enabled() and _is_composite(op):
                with self.applied():  # autograd normally takes these ops apart for us
                    return op._op_dk(_COMPOSITE, *args, **(kwargs or {}))
            return _run(op, args, kwargs or {})

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        # `with self` would save and restore process-wide flags, which threads scramble.
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)


def _run(op: Any, args: tuple, kwargs: dict) -> Any:
    name, writes = _describe(op)
    if name == "_efficientzerotensor":  # zeros with no memory, which crash a dispatch mode
        op = torch.ops.aten.zeros.default
    inputs = list(tensors_in((*args, *kwargs.values())))
    written = list(tensors_in(args[i] if i < len(args) else kwargs.get(key) for i, key in writes))
    if name.startswith("_foreach_") and name not in ANY_MIX:
        return _run_foreach(op, args, kwargs, bool(written))

    home = _result_device(name, args, inputs, written)
    if op.namespace == "c10d":
        check_collective(name, args, home)
    if home != CPU:
        _check_kernel(name, inputs, home)
        thread.last = home
    if _waits(name, args, kwargs, home):
        synchronise(name)
    try:
        result = (op if home == CPU else KERNELS.get(name, op))(*args, **kwargs)
    except RuntimeError as error:
        if home != CPU and (missing := NO_CPU_KERNEL.search(str(error))):
            unsupported(f"{op}, for lack of a CPU kernel ({missing[0]})")
        raise

    outputs = list(tensors_in((result,)))
    if name == "_pack_padded_sequence":
        tag(outputs[1], CPU)  # the batch sizes
    if name != "set_":
        for memory in map(holder, (*outputs, *written)):
            if type(getattr(memory, TAG, Guess())) is Guess:  # a firm tag never changes
                setattr(memory, TAG, home)
    if observer := simulations[-1].observer:
        observer(name, inputs, outputs, written)
    return result


def _run_foreach(op: Any, args: tuple, kwargs: dict, in_place: bool) -> Any:
    """Each position in the lists has a device of its own."""
    lists = [a for a in args if isinstance(a, list | tuple) and a and isinstance(a[0], Tensor)]
    rows = zip(*lists, strict=False)
    homes = [common_device(_describe(op)[0], row, row[:1] if in_place else ()) for row in rows]
    result = op(*args, **kwargs)
    for tensor, home in zip(result or (), homes, strict=False):
        tag(tensor, home)
    return result


def _result_device(name: str, args: tuple, inputs: list[Tensor], written: list[Tensor]) -> int:
    if not inputs or name == "lift_fresh":
        if thread.ambient is not None:
            return thread.ambient
        # torch.Tensor(3) and from_numpy come straight here, as do backward formulas and DDP.
        return CPU if _called_by_user() else Guess(thread.last)
    first = where(inputs[0])
    if name.startswith("index_fill"):  # `x[index] = 1.0` can arrive in this form
        return first if thread.ambient is not None else common_device(name, inputs[:2])
    if name in ANY_MIX:
        return where(inputs[1]) if type(first) is Guess and name.startswith("copy") else first
    if name in CPU_INDICES_ALLOWED:
        values = [v for v in tensors_in(args[2:]) if v.dim() or type(first) is Guess]
        # An assignment fetches its indices from anywhere; a look-up only from the CPU.
        indices = [i for i in tensors_in(args[1]) if where(i) != CPU and "put" not in name]
        return common_device(name, [inputs[0], *values, *indices], inputs[:1])
    if name == "_pack_padded_sequence":
        if where(inputs[1]) != CPU:
            message = "'lengths' argument should be a 1D CPU int64 tensor, but got one on "
            raise DeviceError(message + device_name(where(inputs[1])), "cpu_argument", inputs[1:])
        return first
    return common_device(name, inputs, inputs if name in NO_CPU_SCALARS else written)


def common_device(name: str, operands: Sequence[Tensor], strict: Sequence[Tensor] = ()) -> int:
    """The one device of these operands. Those in `strict` do not pass as CPU scalars."""
    tags = [where(operand) for operand in operands]
    firm = [
        (operand, index)
        for operand, index in zip(operands, tags, strict=True)
        if type(index) is int
        and (index != CPU or operand.dim() or any(operand is other for other in strict))
    ]
    devices = list(dict.fromkeys(index for _, index in firm))
    if len(devices) <= 1:
        return devices[0] if devices else next((i for i in tags if type(i) is Guess), CPU)
    error = DeviceError(
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"{' and '.join(map(device_name, devices))}! (in {name})",
        "mix",
        [operand for operand, _ in firm],
    )
    on_mix = simulations[-1].on_mix
    if on_mix is None:
        raise error
    on_mix(error)
    return max(devices)


def _check_kernel(name: str, inputs: list[Tensor], home: int) -> None:
    if name in NO_INTEGERS and not (inputs[0].is_floating_point() or inputs[0].is_complex()):
        raise DeviceError(f'"{name}_cuda" not implemented for {inputs[0].dtype}', "integers")
    if name == "alias" and thread.ambient is None and _called_by_user():  # torch.Tensor(tensor)
        message = f"expected TensorOptions(device=cpu) (got device={device_name(home)})"
        raise DeviceTypeError(message, "legacy_constructor")


def _waits(name: str, args: tuple, kwargs: dict, home: int) -> bool:
    if name == "copy_" and isinstance(args[1], Tensor):
        crosses = (home == CPU) != (where(args[1]) == CPU)
        return crosses and not (args[2] if len(args) > 2 else kwargs.get("non_blocking"))
    if home == CPU:
        return False
    if name in CPU_INDICES_ALLOWED:
        indices = list(tensors_in(args[1]))
        masked = any(index.dtype == torch.bool for index in indices)
        if masked and "put" in name and len(indices) == 1 and args[2].dim() == 0:
            masked = False  # CUDA turns this into masked_fill
        return masked or any(where(index) == CPU for index in indices)
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return name in SYNCHRONISING


@functools.cache
def _describe(op: Any) -> tuple[str, list[tuple[int, str]]]:
    """An op's bare name, and the position and name of each argument that it writes to."""
    arguments = enumerate(op._schema.arguments)
    writes = [(i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write]
    return op._schema.name.split("::")[1], writes


@functools.cache
def _is_composite(op: Any) -> bool:
    return (
        op.namespace == "aten"
        and torch._C._dispatch_has_kernel(op.name())
        and op.has_kernel_for_dispatch_key(_COMPOSITE)
        and not op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU)
    )


def _called_by_user() -> bool:
    """Whether the Python code that set off the running op is neither torch's nor ours."""
    for frame, _ in stack():
        if frame.f_code is Rules.__torch_dispatch__.__code__ and frame.f_back:
            return owner(frame.f_back.f_code.co_filename) not in ("torch", "devicesafe")
    return False
