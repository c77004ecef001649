"""Pickles functions for a new interpreter, including lambdas, closures and local classes.

pickle stores a function or a class by name. Where a new interpreter could not import that name,
this module stores its code and the values that it uses.
"""

import contextlib
import dataclasses
import enum
import functools
import io
import marshal
import os
import pickle
import pkgutil
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import torch
from torch.nn.utils import parametrize

from ...blame import summary
from ...errors import CannotSimulate, DeviceError, unsupported
from ...places import owner
from ...simulator.simulation import simulations

_FUNCTION_ATTRIBUTES = ("__defaults__", "__kwdefaults__", "__dict__", "__module__", "__qualname__")
_IDENTITY = ("__name__", "__package__", "__file__")
_MADE_WITH_A_CLASS = ("__module__", "__qualname__", "__slots__", "__orig_bases__")
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_TYPES = ("CellType", "MappingProxyType", "MethodType", "ModuleType")
# pickle finds no name for those types, and would copy markers that dataclasses compares with `is`.
_NAMES = {id(getattr(types, name)): f"types:{name}" for name in _TYPES} | {
    id(value): f"dataclasses:{name}"
    for name, value in vars(dataclasses).items()
    if type(value).__module__ == "dataclasses"
}


def portable(*functions: Callable[[], Any]) -> list[Callable[[], Any]]:
    """Returns picklable wrappers of the functions. Objects that they share stay shared."""
    pickled = _PickledFunctions(functions)
    return [functools.partial(pickled, index) for index in range(len(functions))]


class _PickledFunctions:
    """Pickled functions, loaded at the first call so that this happens on virtual GPUs."""

    def __init__(self, functions: tuple) -> None:
        buffer = io.BytesIO()
        try:  # unlike pickle, torch.save keeps tensors that share memory together
            torch.save(functions, buffer, pickle_module=sys.modules[__name__], pickle_protocol=5)
        except Exception as error:
            _cannot_send(error)
        self.packed = buffer.getvalue()

    @functools.cached_property
    def functions(self) -> tuple:
        try:
            location = None if simulations else "cpu"
            return torch.load(io.BytesIO(self.packed), location, weights_only=False)
        except (DeviceError, CannotSimulate):
            raise
        except Exception as error:
            _cannot_send(error)

    def __call__(self, index: int) -> Any:
        return self.functions[index]()


def _cannot_send(error: Exception) -> NoReturn:
    unsupported(
        f"a module whose factory function cannot be sent to a new process ({summary(error)}). "
        "Create that object inside the function"
    )


class Pickler(pickle.Pickler):
    """Creates each object first and sets its contents afterwards, so that cycles can be stored."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.namespaces: dict[int, dict] = {}  # functions with the same globals keep sharing them

    def reducer_override(self, value: Any) -> Any:
        if id(value) in _NAMES:
            return pkgutil.resolve_name, (_NAMES[id(value)],)
        match value:
            case types.FunctionType() if not _has_importable_name(value):
                return self._reduce_function(value)
            case type() if _is_written_in_python(value) and not _has_importable_name(value):
                return _reduce_class(value)
            case types.ModuleType() if _is_importable(value):
                return pkgutil.resolve_name, (value.__name__,)
            case types.ModuleType():
                names = {k: v for k, v in vars(value).items() if k in _IDENTITY or k[:2] != "__"}
                return types.ModuleType, (value.__name__,), names, None, None, _set_attributes
            case types.CellType():
                with contextlib.suppress(ValueError):  # the variable has no value yet
                    state = {"cell_contents": value.cell_contents}
                    return types.CellType, (), state, None, None, _set_attributes
                return types.CellType, ()
            case types.CodeType():
                return marshal.loads, (marshal.dumps(value),)
            case types.MethodType() if isinstance(value.__func__, types.FunctionType):
                return types.MethodType, (value.__func__, value.__self__)
            case types.MappingProxyType():
                return types.MappingProxyType, (dict(value),)
            case property():
                return type(value), (value.fget, value.fset, value.fdel)
            case classmethod() | staticmethod():
                return type(value), (value.__func__,)
            case functools._lru_cache_wrapper() if not _has_importable_name(value):
                return functools.cache, (value.__wrapped__,)
            case TypeVar():
                return TypeVar, (value.__name__,)
            case torch.nn.Module() if parametrize.is_parametrized(value):  # pickle rejects it
                return object.__new__, (type(value),), vars(value)
        return (threading.RLock, ()) if isinstance(value, _LOCKS) else NotImplemented

    def _reduce_function(self, function: types.FunctionType) -> tuple:
        code, names = function.__code__, function.__globals__
        attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
        home: Any = sys.modules.get(names.get("__name__", ""))
        used = {}
        if getattr(home, "__dict__", None) is not names or not _is_installed(home):
            identity = {name: names[name] for name in _IDENTITY if name in names}
            home = self.namespaces.setdefault(id(names), identity)
            used = {name: names[name] for name in _names_in(code) if name in names}
        state = attributes, used, _submodules(code, used)
        return _new_function, (code, home, function.__closure__), state, None, None, _fill_function


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _submodules(code: types.CodeType, used: dict[str, Any]) -> list[types.ModuleType]:
    """The submodules that the code uses as `a.b`, which need an `import a.b` to exist."""
    names = set(_names_in(code))
    found = [value for value in used.values() if isinstance(value, types.ModuleType)]
    for package in found:  # submodules are appended during the loop
        children = (sys.modules.get(f"{package.__name__}.{name}") for name in names)
        found += [child for child in children if child is not None and child not in found]
    return found


def _reduce_class(kind: type) -> tuple:
    if isinstance(kind, enum.EnumMeta):  # its members must be there from the start
        early = {name: member.value for name, member in vars(kind)["_member_map_"].items()}
        late = {k: v for k, v in vars(kind).items() if isinstance(v, types.FunctionType | property)}
    else:
        early = {name: vars(kind)[name] for name in _MADE_WITH_A_CLASS if name in vars(kind)}
        automatic = types.GetSetDescriptorType | types.MemberDescriptorType
        late = {
            name: value
            for name, value in vars(kind).items()
            if name not in (*early, "_abc_impl") and not isinstance(value, automatic)
        }
    arguments = type(kind), kind.__name__, kind.__bases__, early
    return _new_class, arguments, late, None, None, _set_attributes


def _is_written_in_python(kind: type) -> bool:
    in_c = types.WrapperDescriptorType | types.MethodDescriptorType | types.BuiltinFunctionType
    own = (v for v in vars(kind).values() if isinstance(v, in_c))
    return not any(kind in (getattr(v, "__objclass__", 0), getattr(v, "__self__", 0)) for v in own)


def _has_importable_name(value: Any) -> bool:
    module = sys.modules.get(value.__module__)
    try:
        found = functools.reduce(getattr, value.__qualname__.split("."), module)
    except AttributeError:
        return False
    return found is value and module is not None and _is_importable(module)


def _is_installed(module: types.ModuleType) -> bool:
    file = vars(module).get("__file__") or ""
    if module.__name__ == "__main__":
        return False
    if os.path.isfile(file):
        return owner(file) != "user"
    package = sys.modules.get(module.__name__.partition(".")[0])
    if package is None or package is module:
        return module.__name__ in sys.builtin_module_names
    return _is_installed(package)  # C code or a lazy import made it


def _is_importable(module: types.ModuleType) -> bool:
    """Whether importing its name would find its file. For a test module it may not."""
    if _is_installed(module):
        return True
    # Importing a script that is still running would start the check again.
    if module.__name__ == "__main__" or getattr(module.__spec__, "_initializing", False):
        return False
    package = module.__name__.rpartition(".")[0]
    parent = sys.modules.get(package)
    if package and not (parent and hasattr(parent, "__path__") and _is_importable(parent)):
        return False
    path = parent.__path__ if parent else None
    specs = (finder.find_spec(module.__name__, path) for finder in sys.meta_path)
    spec = next(filter(None, specs), None)
    return spec is not None and spec.origin == vars(module).get("__file__")


def _new_function(code: types.CodeType, home: Any, closure: tuple | None) -> Callable:
    return types.FunctionType(code, home if isinstance(home, dict) else vars(home), closure=closure)


def _fill_function(function: types.FunctionType, state: tuple) -> None:
    attributes, used, _ = state
    _set_attributes(function, attributes)
    function.__globals__.update(used)


def _new_class(metaclass: type, name: str, bases: tuple, early: dict) -> type:
    return types.new_class(name, bases, {"metaclass": metaclass}, lambda body: body.update(early))


def _set_attributes(target: object, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)
