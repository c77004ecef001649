"""Finds the random generators that a dataset or a module keeps for itself, and reseeds them."""

import functools
import gc
import random
import sys
from collections import deque
from collections.abc import Mapping
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from .seeding import seeds

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
GLOBAL_GENERATORS = (vars(random)["_inst"], np.random.mtrand._rand, torch.default_generator)
PLAIN_VALUES = (str, bytes, int, float, type(None), np.ndarray, torch.Tensor, ModuleType, type)
# A longer list holds samples and not transforms, and searching it would delay the start.
MAX_ITEMS, MAX_OBJECTS = 1000, 50_000


def find_generators(*roots: Any) -> list[Any]:
    """The generators that the objects hold at any depth, or that their classes and modules do."""
    found, pending = [], deque(roots)
    seen: dict[int, Any] = {id(each): each for each in GLOBAL_GENERATORS}  # keeps the ids in use
    while pending and len(seen) < MAX_OBJECTS:
        value = pending.popleft()
        if id(value) in seen or isinstance(value, PLAIN_VALUES):
            continue
        seen[id(value)] = value
        if isinstance(value, GENERATORS):
            found.append(value)
        else:
            pending += _held_by(value)
    return found


def reseed(generators: list[Any], *key: int | str) -> None:
    """Gives each generator a seed of its own, which follows from the key."""
    for number, generator in enumerate(generators):
        seed = seeds(*key, "own generator", number)[0]
        if isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        else:
            generator.seed(seed)


def _held_by(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return list(items) if len(value) <= MAX_ITEMS else []
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, FunctionType):
        closure = gc.get_referents(*value.__closure__ or ())  # the cells' contents, if any
        return [*closure, value.__defaults__, *_generators_in(value.__globals__)]
    if isinstance(value, MethodType | BuiltinMethodType):  # such as `self.draw = generator.random`
        return [value.__self__]
    return [*getattr(value, "__dict__", {}).values(), *_shared_by_class(type(value))]


def _shared_by_class(kind: type) -> list[Any]:
    """The generators in the body of a class or its bases, or at the top of their files."""
    bases = [
        base for base in kind.__mro__ if not base.__module__.startswith(("torch.", "builtins"))
    ]
    owners = [*bases, *filter(None, (sys.modules.get(base.__module__) for base in bases))]
    return [generator for owner in owners for generator in _generators_in(vars(owner))]


def _generators_in(namespace: Mapping[str, Any]) -> list[Any]:
    return [value for value in list(namespace.values()) if issubclass(type(value), GENERATORS)]
