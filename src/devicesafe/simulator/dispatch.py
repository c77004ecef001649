"""Runs each op under CUDA's rules. This sits below autograd, so they hold in backward too."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..blame import pass_on, raise_if_ours
from ..internals import find
from ..places import owner, stack
from .collectives import nccl, works
from .cuda import generators, scratch
from .events import OpRan, TensorAwaited, stream
from .functions.calls import intercepting
from .libraries import cufft
from .ops import determinism, dtypes, rules
from .ops.operation import Operation
from .placement import (
    TAG,
    device_of,
    in_fake_mode,
    is_wrapper,
    storage_of,
    tag,
    tag_memory,
    tensors_in,
)
from .shapes import running as shapes
from .simulation import (
    CPU,
    GuessedDevice,
    device_index,
    simulations,
    synchronise,
    temporarily,
    thread,
)
from .stand_ins import refuses

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_EXPLICIT = torch._C.DispatchKey.CompositeExplicitAutograd
_DECOMPOSED = {  # decomposed, since their inner ops accept CPU indices
    find("torch:ops.aten._unsafe_masked_index"),
    find("torch:ops.aten._unsafe_masked_index_put_accumulate"),
}
_FUNCTIONAL = ("_c10d_functional", "_c10d_functional_autograd", "_dtensor")
_LAZY_ZEROS = find("torch:ops.aten._efficientzerotensor.default")
_REAL_DEVICE = torch.device("cpu")


class Dispatch(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and the guard would slow every op

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if isinstance(op, torch._ops.HigherOrderOperator):  # such as DTensor's random ops
            kernel = op.py_kernels.get(torch._C.DispatchKey.CUDA) or refuses(f"the operator {op}")
            with self.applied(), intercepting():
                return kernel(*args, **kwargs)
        if types and simulations and _is_for_a_subclass(op, (*args, *kwargs.values())):
            return self._hand_to_subclass(op, args, kwargs)
        with torch._C.DisableTorchFunction():
            if not simulations or in_fake_mode():  # a thread may outlive the block
                return op(*args, **kwargs)
            if _is_composite(op):  # in inference mode, or inside a tensor subclass
                with self.applied():  # autograd normally takes these ops apart for us
                    return op._op_dk(_COMPOSITE, *args, **kwargs)
            if op.overloadpacket in _DECOMPOSED:
                with self.applied():
                    return op._op_dk(_EXPLICIT, *args, **kwargs)
            if _is_functional_collective(op):  # it allocates, then calls a c10d op
                device_id = device_of(next(tensors_in(args)))
                with self.applied(), temporarily(thread, "call_device", device_id):
                    return op._op_dk(_EXPLICIT, *args, **kwargs)
            if op is _LAZY_ZEROS:  # it crashes a dispatch mode
                op = torch.ops.aten.zeros.default
            try:
                return _run(Operation(op, args, kwargs))
            except Exception as error:
                raise_if_ours(error, "the simulation")
                raise

    def _hand_to_subclass(self, op: Any, args: tuple, kwargs: dict) -> Any:
        """Lets a wrapper subclass run the op with both modes on, so that its parts are checked.

        Only C++ can call DTensor's handler, and it does so when a mode returns NotImplemented. So
        the op is dispatched again and declined, and this outer call then turns the function mode
        back off.
        """
        if (handover := thread.handover) is not None:
            thread.handover = None
            handover.enter_context(intercepting())
            return NotImplemented
        with (
            self.applied(),
            torch._C.DisableTorchFunction(),
            contextlib.ExitStack() as handover,
            temporarily(thread, "handover", handover),
        ):
            return op(*args, **kwargs)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        # `with self` would save and restore process-wide flags, which is not thread-safe.
        push, pop = torch._C._push_on_torch_dispatch_stack, torch._C._pop_torch_dispatch_stack
        push(self)
        try:
            yield
        finally:
            pop(None)


def _run(call: Operation) -> Any:
    works.latest.work = None  # its caller has it by now, and it would keep its tensors alive
    if call.name.startswith("_foreach_"):
        device_ids = rules.foreach_devices(call)
        result = _on_cpu(call)
        for tensor, device_id in zip(result or (), device_ids, strict=False):
            tag(tensor, device_id)
        stream.emit(OpRan(call.exact_name, call.inputs, result or [], call.written))
        return result

    for tensor in call.inputs if call.name in ("wait_tensor", "wait_tensors") else ():
        stream.emit(TensorAwaited(tensor))
    if is_collective := call.op.namespace == "c10d":
        device_id, result = nccl.run(call)
    else:
        device_id = _result_device(call)
        if rules.synchronises_host(call, device_id):
            synchronise(call.exact_name)
        if device_id != CPU and not call.inputs:
            _require_memory(call, device_id)
        result = generators.run_with_generator(
            call, device_id, _on_cpu if device_id == CPU else _on_gpu
        )
    if device_id != CPU:
        thread.last_device = device_id

    outputs = list(tensors_in((result,)))
    if call.name == "_pack_padded_sequence":
        tag(outputs[1], CPU)  # the batch sizes
    if call.name != "set":
        for memory in map(storage_of, (*outputs, *call.written)):
            _update_tag(memory, device_id)
    scratch.count(call, outputs, device_id)
    stream.emit(
        OpRan(
            call.exact_name,
            call.inputs,
            outputs,
            call.written,
            device_id,
            call.is_random,
            is_collective,
            call,
        )
    )
    return result


def _result_device(call: Operation) -> int:
    """The device of the op's result."""
    device = call.kwargs.get("device")
    if device is not None and device.type == "cuda":  # from C++, or from a tensor subclass
        call.kwargs["device"] = _REAL_DEVICE
        with temporarily(thread, "in_lazy_call", True):  # only Python's calls start torch.cuda
            return device_index(device) or 0
    if device is not None and device.type == "meta":
        return CPU  # it has no memory, and so gets no tag
    if call.name == "_to_copy" and thread.destination is not None:
        return thread.destination
    if call.inputs and call.name != "lift_fresh":
        return rules.result_device(call)
    if thread.call_device is not None:
        return thread.call_device
    # from_numpy comes straight here, as do backward formulas and DDP.
    return CPU if _called_by_user() else GuessedDevice(thread.last_device)


def _require_memory(call: Operation, device_id: int) -> None:
    """Raises out-of-memory before the host allocates the tensor, which it may be unable to do."""
    if (size := call.argument("size")) and call.kwargs.get("layout") in (None, torch.strided):
        dtype = call.kwargs.get("dtype") or torch.get_default_dtype()
        simulations[-1].account(device_id).require(math.prod(size) * dtype.itemsize)


def _on_cpu(call: Operation) -> Any:
    return shapes.run(call, _kernel) if simulations[-1].shapes_only else _kernel(call)


def _kernel(call: Operation) -> Any:
    return pass_on(call.op, *call.args, **call.kwargs)


def _on_gpu(call: Operation) -> Any:
    if thread.in_16_bit_fft:
        cufft.check_sizes(call)
    dtypes.check(call)
    determinism.check(call)
    return shapes.run(call, dtypes.run) if simulations[-1].shapes_only else dtypes.run(call)


def _update_tag(memory: Any, device_id: int) -> None:
    """Replaces a missing or guessed tag, and recounts a storage that the op has resized."""
    attributes = vars(memory)
    if type(attributes.get(TAG, GuessedDevice())) is GuessedDevice:
        tag_memory(memory, device_id)
    elif "_allocation" in attributes and attributes["_allocation"].requested != memory.nbytes():
        tag_memory(memory, attributes[TAG])


def _is_for_a_subclass(op: Any, arguments: tuple) -> bool:
    """Whether a wrapper subclass handles the op. Only jagged tensors handle composite ops."""
    wrappers = filter(is_wrapper, tensors_in(arguments))
    return any(not _is_composite(op) or wrapper.is_nested for wrapper in wrappers)


@functools.cache
def _is_composite(op: Any) -> bool:
    return (
        op.namespace == "aten"
        and torch._C._dispatch_has_kernel(op.name())
        and op.has_kernel_for_dispatch_key(_COMPOSITE)
        and not op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU)
    )


@functools.cache
def _is_functional_collective(op: Any) -> bool:
    return op.namespace in _FUNCTIONAL and any(a.name == "group_name" for a in op._schema.arguments)


def _called_by_user() -> bool:
    """Whether the running op was called from outside torch and devicesafe."""
    for frame, _ in stack():
        if frame.f_code is Dispatch.__torch_dispatch__.__code__ and frame.f_back:
            return owner(frame.f_back.f_code.co_filename) not in ("torch", "devicesafe")
    return False
