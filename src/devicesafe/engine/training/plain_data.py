"""Turns state into the tensors and plain values that a `weights_only` load accepts, and back."""

import collections
import hashlib
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...places import owner

PRIMITIVES = (type(None), bool, int, float, str, bytes)
SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, collections.deque)}
MAPPINGS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (dict, collections.OrderedDict, collections.Counter, collections.defaultdict)
}
FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set)}


class NotPlain(Exception):
    """A value holds something else than data, such as a layer, a function or an open file."""


def encode(value: Any, depth: int = 32) -> Any:
    """Copies a value. Anything but a primitive becomes a tuple that starts with its kind."""
    kind = type(value)
    if kind in PRIMITIVES:
        return value
    if not depth:
        raise NotPlain
    if kind is Tensor:
        return "tensor", value.detach().to("cpu", copy=True), value.is_cpu
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return "array", value.tobytes(), value.dtype.str, shape
    if isinstance(value, Path):
        return "path", str(value)
    if kind in SEQUENCES.values():
        items = [encode(item, depth - 1) for item in value]
        return kind.__name__, items, getattr(value, "maxlen", None)
    factory = getattr(value, "default_factory", None) if kind in MAPPINGS.values() else kind
    if kind in MAPPINGS.values() and factory in (None, *FACTORIES.values()):
        items = [(encode(key, depth - 1), encode(value[key], depth - 1)) for key in value]
        return kind.__name__, items, factory and factory.__name__
    if is_users_object(value):
        return "object", encode(vars(value), depth - 1), kind.__module__, kind.__name__
    raise NotPlain


def decode(encoded: Any, device: torch.device | str = "cpu") -> Any:
    """Tensors that were on a GPU go to `device`."""
    if not isinstance(encoded, tuple):
        return encoded
    kind, content, *facts = encoded
    if kind == "tensor":
        return content.to("cpu" if facts[0] else device, copy=True)
    if kind == "array":
        array = np.frombuffer(content, facts[0]).copy()
        return array[0] if facts[1] is None else array.reshape(facts[1])
    if kind == "path":
        return Path(content)
    if kind in SEQUENCES:
        return SEQUENCES[kind]((decode(item, device) for item in content), *filter(None, facts))
    if kind in MAPPINGS:
        items = {decode(key): decode(item, device) for key, item in content}
        return (
            collections.defaultdict(FACTORIES.get(facts[0]), items)
            if facts[0]
            else MAPPINGS[kind](items)
        )
    found = getattr(sys.modules.get(facts[0]), facts[1], None)
    if not (isinstance(found, type) and _is_users_class(found)):
        raise NotPlain
    rebuilt: Any = object.__new__(found)
    rebuilt.__dict__.update(decode(content, device))
    return rebuilt


def digest(value: Any) -> str:
    """Hashes the data in a nested value. Any other object counts by its type alone."""
    hash = hashlib.sha256()

    def visit(item: Any) -> None:
        if isinstance(item, Tensor) and item.layout == torch.strided:
            hash.update(item.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        elif isinstance(item, np.ndarray | np.generic) and not item.dtype.hasobject:
            hash.update(item.tobytes())
        elif isinstance(item, list | tuple) and all(type(each) in PRIMITIVES for each in item):
            hash.update(repr(item).encode(errors="backslashreplace"))
        elif isinstance(item, dict | list | tuple):
            for each in item.items() if isinstance(item, dict) else item:
                visit(each)
        else:
            visit([item if type(item) in PRIMITIVES else type(item).__name__])

    visit(value)
    return hash.hexdigest()[:32]


def is_users_object(value: Any) -> bool:
    """Whether it is nothing but attributes, in a class of the user's, as a meter is."""
    return hasattr(value, "__dict__") and _is_users_class(type(value))


def _is_users_class(kind: type) -> bool:
    if kind.__base__ is not object or issubclass(kind, nn.Module) or hasattr(kind, "__getitem__"):
        return False
    module = sys.modules.get(kind.__module__)
    is_found = getattr(module, kind.__name__, None) is kind
    file = getattr(module, "__file__", None)
    return is_found and (owner(file) == "user" if file else kind.__module__ == "__main__")
