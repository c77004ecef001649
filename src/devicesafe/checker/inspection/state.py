"""Lists all that a module holds, registered or not, and takes snapshots of it."""

import collections
import itertools
import weakref
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...simulator.placement import device_of, storage_notes, tag, unsimulated
from ...simulator.shapes.hollow import lacks_values, mark

ASSIGNMENTS = "_devicesafe_assignments"
_BOOKKEEPING = {*vars(nn.Module()), ASSIGNMENTS, "_former_parameters", "_is_replica"}
_MUTABLE = (collections.OrderedDict, dict, list, set, collections.deque)
_DEPTH, _WIDTH = 5, 500  # enough for caches and configs, without walking a vocabulary


class Slot(NamedTuple):
    """A value that is reached through the attribute `key` of the module `layer`."""

    name: str
    value: Any
    layer: nn.Module
    key: str

    @property
    def is_parameter(self) -> bool:
        return self.key in self.layer._parameters

    @property
    def is_buffer(self) -> bool:
        return self.key in self.layer._buffers


def contents(
    value: object, name: str = "", seen: set[int] | None = None, depth: int = _DEPTH
) -> Iterator[tuple[str, Any]]:
    """Yields a value and everything nested in it, each with the expression that reaches it."""
    yield name, value
    seen = set() if seen is None else seen
    if depth == 0 or id(value) in seen or isinstance(value, Tensor | ModuleType | type):
        return
    seen.add(id(value))
    inside: Iterator[tuple[str, object]]
    if isinstance(value, nn.Module):
        inside = ((f".{key}", item) for key, item in (_attributes(value) | value._modules).items())
    elif isinstance(value, Mapping):
        inside = ((f"[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple | collections.deque):
        inside = ((f"[{index}]", item) for index, item in enumerate(value))
    else:
        inside = ((f".{key}", item) for key, item in _namespace(value).items())
    for step, item in list(itertools.islice(inside, _WIDTH)):
        yield from contents(item, name + step, seen, depth - 1)


def tensors_of(value: object) -> list[Tensor]:
    return [item for _, item in contents(value) if isinstance(item, Tensor)]


def slots(module: nn.Module) -> list[Slot]:
    seen = {id(layer) for layer in module.modules()}
    return [
        Slot(name, value, layer, key)
        for prefix, layer in module.named_modules()
        for key, attribute in _attributes(layer).items()
        for name, value in contents(attribute, f"{prefix}.{key}".lstrip("."), seen)
    ]


def tensor_slots(module: nn.Module) -> list[Slot]:
    return [slot for slot in slots(module) if has_values(slot.value)]


def has_values(value: object) -> bool:
    return isinstance(value, Tensor) and not nn.parameter.is_lazy(value) and not value.is_meta


def _namespace(value: object) -> dict[str, Any]:
    """Like vars(), but bypasses a custom __getattr__, which may raise anything."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found if isinstance(found, dict) else {}


def _attributes(layer: nn.Module) -> dict[str, Any]:
    plain = {key: value for key, value in vars(layer).items() if key not in _BOOKKEEPING}
    return layer._parameters | layer._buffers | plain


def cpu_copy(value: Any) -> Any:
    """Returns a detached CPU copy, which later steps cannot change."""
    if not isinstance(value, Tensor):
        return value
    with unsimulated():
        if lacks_values(value):
            return mark(value.new_zeros(()).expand(value.shape))
        if not isinstance(value, nn.Parameter) or value.layout != torch.strided:
            return value.detach().to_dense().clone()
        # Most snapshots hold the same weights, and can share one copy of them.
        copies = storage_notes(value).setdefault("_copies", weakref.WeakValueDictionary())
        for copy in copies.values():
            if copy.dtype == value.dtype and torch.equal(copy, value):
                return copy
        copy = value.detach().clone()
        copies[id(copy)] = copy
        return copy


def cpu_tensors_of(value: object) -> list[Tensor]:
    return [cpu_copy(tensor) for tensor in tensors_of(value)]


def same(ours: Any, theirs: Any, noise: float = 0.0) -> bool:
    """Whether two values are equal up to rounding, plus an absolute tolerance `noise`."""
    if not (isinstance(ours, Tensor) and isinstance(theirs, Tensor)):
        return type(ours) is type(theirs) and repr(ours) == repr(theirs)
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if lacks_values(ours) or lacks_values(theirs):
        return True
    with unsimulated():
        if not (ours.is_floating_point() or ours.is_complex()):
            return torch.equal(ours, theirs)
        rounding = max(1e-4, 8 * torch.finfo(ours.dtype).eps) * magnitude(ours) if noise else 0.0
        return torch.allclose(ours, theirs, rtol=1e-6, atol=noise + rounding, equal_nan=True)


def all_same(ours: list, theirs: list) -> bool:
    """Compares lists of outputs or gradients, with a tolerance scaled to their largest value."""
    noise = 1e-12 + 1e-6 * max((magnitude(t) for t in ours if t is not None), default=0.0)
    pairs = zip(ours, theirs, strict=False)
    return len(ours) == len(theirs) and all(same(a, b, noise) for a, b in pairs)


def magnitude(tensor: Tensor) -> float:
    is_real = tensor.is_floating_point() or tensor.is_complex()
    if not (tensor.numel() and is_real) or lacks_values(tensor):
        return 0.0
    with unsimulated():
        return float(tensor.abs().nan_to_num(0, 0, 0).max())


def overwrite(tensor: Tensor, value: Tensor) -> None:
    device_id = device_of(tensor)
    with unsimulated():
        if tensor.layout != torch.strided or lacks_values(value) or same(tensor, value):
            return
        if tensor.shape == value.shape:
            tensor.data.copy_(value)
        else:
            tensor.data = tag(value.clone(), device_id)


def _builtin_type(container: object) -> Any:
    """The container's built-in base class, whose methods work even on a read-only subclass."""
    return next(kind for kind in _MUTABLE if isinstance(container, kind))


def _items(container: Any) -> list:
    """A container's items as a flat list. A dict's keys and values alternate."""
    builtin = _builtin_type(container)
    if isinstance(container, dict):
        return list(itertools.chain.from_iterable(builtin.items(container)))
    return list(builtin.__iter__(container))


def _refill(container: Any, items: list) -> None:
    builtin = _builtin_type(container)
    builtin.clear(container)
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            builtin.__setitem__(container, key, value)
    elif isinstance(container, set):
        builtin.update(container, items)
    else:
        builtin.extend(container, items)


class Snapshot:
    """A module's state, which can be restored.

    deepcopy cannot be used: it rejects tensors with a graph, and does not copy closures.
    """

    def __init__(self, module: nn.Module) -> None:
        held = slots(module)
        containers = [slot.value for slot in held if issubclass(type(slot.value), _MUTABLE)]
        for layer in module.modules():
            containers += [vars(layer), layer._parameters, layer._buffers, layer._modules]
        containers += [_namespace(slot.value) for slot in held]
        self.containers = [(container, _items(container)) for container in containers]
        plain = int | float | str | None
        self.slots = {s.name: s for s in held if has_values(s.value) or isinstance(s.value, plain)}
        self.values = {name: cpu_copy(slot.value) for name, slot in self.slots.items()}

    def restore(self) -> None:
        for container, saved in self.containers:
            if list(map(id, _items(container))) != list(map(id, saved)):
                _refill(container, saved)
        for name, slot in self.slots.items():
            if isinstance(slot.value, Tensor):
                overwrite(slot.value, self.values[name])

    def differences(self, values: dict[str, Any]) -> list[str]:
        """The names whose value is different or missing in `values`."""
        return [name for name, value in self.values.items() if not same(value, values.get(name))]
