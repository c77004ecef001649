"""Builds objects from `_target_` blocks."""

import functools
import importlib
import inspect
import math
import pkgutil
import typing
from collections.abc import Callable, Mapping, Sequence
from types import NoneType
from typing import Any

from ...failures import InputError, suggest
from .checks import sweep_hint
from .conversion import as_whole_number, from_text, kinds_of

# An error in these libraries' constructors is reported as a bad config, without a traceback.
LIBRARIES = {"torch", "torchmetrics", "lightning"}
# The values that fit an argument, by its annotation. Other annotations are not checked.
ACCEPTED_TYPES = {
    int: (int,),
    float: (int, float),
    bool: (bool,),
    str: (str,),
    NoneType: (NoneType,),
}
# How a config spells an argument, by its annotation.
SPELLINGS: dict[Any, str] = {
    **dict.fromkeys([int, float, bool, str], "one value"),
    **dict.fromkeys([list, tuple, Sequence], "a list in [...]"),
    **dict.fromkeys([dict, Mapping], "names and values in {...}"),
    NoneType: "null",
}
# Settings that other projects give to the model or to the dataset.
MISPLACED_SETTINGS = {
    **dict.fromkeys(["lr", "learning_rate"], "optimizer.lr"),
    **{name: name for name in ("optimizer", "scheduler", "batch_size")},
    "num_workers": "workers",
}


class Refused(str):
    """A target or an argument from a checkpoint, with which no block may be built."""

    reason: str

    @classmethod
    def because(cls, text: str, reason: str) -> "Refused":
        refused = cls(text)
        refused.reason = reason
        return refused


def build(block: Any, key: str, *args: Any) -> Any:
    """Calls the block's target with `args` and its other keys. `key` names it in messages."""
    target = locate(block, key)
    kwargs = {
        name: _build_nested(v, f"{key}.{name}") for name, v in block.items() if name != "_target_"
    }
    called_later = kwargs.pop("_partial_", False) and not args
    _check_arguments(target, args, kwargs, key, complete=not called_later)
    if called_later:
        return functools.partial(target, **kwargs)
    try:
        return target(*args, **kwargs)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
    except Exception as error:
        if isinstance(error, TypeError | AttributeError):
            _blame_an_argument(target, kwargs, key)
        if block["_target_"].partition(".")[0] not in LIBRARIES:
            raise
        reason = str(error).partition("\n")[0]
        known = _signature(target).parameters  # with **kwargs, a typo gets this far
        hints = [suggest(name, known) for name in kwargs if name in reason and name not in known]
        message = f"{key}: {block['_target_']} refuses {kwargs}: {reason}"
        raise InputError(". ".join([message, *hints])) from None


def locate(block: Any, key: str) -> Any:
    """Imports and returns the class or function that the block's `_target_` names."""
    if not isinstance(block, dict) or not isinstance(path := block.get("_target_"), str):
        raise InputError(f"{key} needs a _target_, the dotted name of a class; it holds {block!r}.")
    if isinstance(path, Refused):
        raise InputError(path.reason)
    found: Any = None
    parts = path.split(".")
    for depth, name in enumerate(parts, 1):
        if depth > 1 and hasattr(found, name):
            found = getattr(found, name)
            continue
        module = ".".join(parts[:depth])
        try:
            found = importlib.import_module(module or "?")
        except ModuleNotFoundError as error:
            if error.name and not f"{module or '?'}.".startswith(f"{error.name}."):
                raise  # the module exists, and one of its own imports failed
            files = pkgutil.iter_modules(getattr(found, "__path__", []) if found else None)
            names = {n for n in (*dir(found), *(f.name for f in files)) if not n.startswith("_")}
            raise InputError(
                f"{key}._target_: cannot find {path}. {suggest(name, names)}"
            ) from None
    if not callable(found):
        raise InputError(f"{key}._target_: {path} is not a class or a function.")
    return found


def _build_nested(value: Any, key: str) -> Any:
    """Builds each block inside an argument."""
    if isinstance(value, Refused):
        raise InputError(value.reason)
    if isinstance(value, list):
        return [_build_nested(item, f"{key}.{index}") for index, item in enumerate(value)]
    if isinstance(value, dict) and "_target_" in value:
        return build(value, key)
    if isinstance(value, dict):
        return {name: _build_nested(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, float) and math.isnan(value):
        raise InputError(f"{key} is not a number.")
    return value


def _signature(target: Callable) -> inspect.Signature:
    try:
        return inspect.signature(target)
    except ValueError:  # written in C, so it may take anything
        return inspect.signature(lambda *args, **kwargs: None)


def _check_arguments(
    target: Callable, args: tuple, kwargs: dict[str, Any], key: str, complete: bool
) -> None:
    """Checks the arguments against the target's signature, and converts `kwargs` in place."""
    signature = _signature(target)
    known = {name: p for name, p in signature.parameters.items() if p.kind != p.VAR_KEYWORD}
    for name, value in kwargs.items():
        if name in known:
            kwargs[name] = _as_argument(value, known[name], f"{key}.{name}")
        elif str(name).endswith(")"):  # inside {...}, the comma has cut a tuple in two
            raise InputError(f"{key}: write a list in square brackets, such as [0.9, 0.999].")
        elif len(known) == len(signature.parameters):
            hint = suggest(str(name), known, likeness=0.75)
            if not hint.startswith("Did") and name in MISPLACED_SETTINGS:
                hint = f"Write {MISPLACED_SETTINGS[name]}."
            raise InputError(f"unknown argument {key}.{name}. {hint}")
    try:
        (signature.bind if complete else signature.bind_partial)(*args, **kwargs)
    except TypeError as error:
        raise InputError(f"{key}: {error}.") from None


def _as_argument(value: Any, parameter: inspect.Parameter, key: str) -> Any:
    """Converts a value by the parameter's annotation, or else by its default, and checks it."""
    annotation, default_type = parameter.annotation, type(parameter.default)
    if parameter.name == "reduction" and value is None and annotation is str:
        raise InputError(f"{key} is empty. Write mean, or none in lower case.")
    if parameter.name == "root" and type(value) is int and str in (annotation, default_type):
        return str(value)  # a folder that is named by a reference, such as ${year}
    value = from_text(value, default_type if annotation is parameter.empty else annotation)
    return _check_type(as_whole_number(value, annotation), annotation, key)


def _blame_an_argument(target: Callable, kwargs: dict[str, Any], key: str) -> None:
    """After the target has failed, raises an InputError for an argument of the wrong kind.

    Checking earlier would refuse arguments that work despite their annotation.
    """
    parameters = _signature(target).parameters
    for name, value in kwargs.items():
        if name not in parameters or value is parameters[name].default:
            continue
        kinds = [typing.get_origin(kind) or kind for kind in kinds_of(parameters[name].annotation)]
        spellings = [SPELLINGS.get(kind) for kind in kinds if not _is_tensor(kind)] or [None]
        if value is None and NoneType not in kinds and (all(spellings) or name == "root"):
            raise InputError(f"{key}.{name} is empty, but needs a value.") from None
        if all(spellings) and SPELLINGS.get(type(value), spellings[0]) not in spellings:
            raise InputError(f"{key}.{name} must be {spellings[0]}, not {value!r}.") from None


def _is_tensor(kind: Any) -> bool:
    return getattr(kind, "__name__", "") == "Tensor"  # by name, to import no torch


def _check_type(value: Any, annotation: Any, key: str) -> Any:
    """Refuses a plain value that contradicts the annotation. Makes a list a tensor if needed."""
    kinds = kinds_of(annotation)
    # A config cannot spell a tensor, so `float | Tensor` means float here, and `Tensor` a list.
    tensors = [kind for kind in kinds if _is_tensor(kind)]
    kinds = tuple(kind for kind in kinds if kind not in tensors)
    numbers = isinstance(value, list) and all(type(item) in ACCEPTED_TYPES[float] for item in value)
    if tensors and numbers and set(kinds) <= {NoneType}:
        return tensors[0](value)
    if value is None or set(kinds) <= {NoneType}:
        return value
    plain = type(value) in ACCEPTED_TYPES and all(kind in ACCEPTED_TYPES for kind in kinds)
    if plain and not any(type(value) in ACCEPTED_TYPES[kind] for kind in kinds):
        expected = kinds[0].__name__
        raise InputError(f"{key} must be of type {expected}, not {value!r}.{sweep_hint(value)}")
    return value
