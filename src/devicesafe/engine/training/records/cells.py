"""Describes what a notebook's cell or a running script has defined, from the objects themselves.

Such code has no file, or shares one with the lines that drive the run. A function is described by
its bytecode and by the values of the globals that it reads.
"""

import bisect
import dis
import hashlib
import re
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

PADDING = {"NOP", "EXTENDED_ARG", "PUSH_NULL", "RESUME"}  # these vary with the layout of a cell
WRAPPED = ("__wrapped__", "__func__", "fget", "func", "args", "keywords")
COLLECTING = re.compile(r"\w+\.(append|extend|add|setdefault)")


def is_interactive(module: str) -> bool:
    has_no_file = module in sys.modules and not getattr(sys.modules[module], "__spec__", None)
    return has_no_file or module in ("__main__", "__mp_main__")


def describe(target: str) -> tuple[str, list[str]]:
    """Returns a text that changes with the object, and the dotted names that it uses from files.

    The text is empty if this process has no such object.
    """
    module, *attributes = target.split(".")
    value: Any = sys.modules[module]
    for name in attributes:
        value = getattr(value, name, None)
    describer = _Describer()
    return "" if value is None else describer.text(value), describer.imported


def global_names(code: CodeType) -> Iterator[str]:
    """Yields each global that the code reads, with the attributes after it: `np.random.rand`."""
    name = ""
    for instruction in _instructions(code):
        if name and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            name += f".{instruction.argval}"
            continue
        if name:
            yield name
        name = instruction.argval if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") else ""


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of the code, and of the functions and classes inside it."""
    yield from (each for each in dis.get_instructions(code) if each.opname not in PADDING)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


class _Describer:
    def __init__(self) -> None:
        self.imported: list[str] = []
        self.seen: dict[int, tuple[Any, str]] = {}  # the object is kept, so that its id is too

    def text(self, value: Any) -> str:
        if isinstance(value, str | bytes | int | float | None):
            return ascii(value)
        if id(value) not in self.seen:
            self.seen[id(value)] = value, "a cycle"
            parts = [type(value).__name__, *map(self.text, self._parts(value))]
            self.seen[id(value)] = value, hashlib.sha256(ascii(parts).encode()).hexdigest()
        return self.seen[id(value)][1]

    def _parts(self, value: Any) -> list[Any]:
        """What the value consists of."""
        if isinstance(value, ModuleType):
            return [value.__name__]
        if isinstance(value, CodeType):
            return _bytecode(value)
        if isinstance(value, FunctionType) and is_interactive(
            value.__globals__.get("__name__", "")
        ):
            closure = [cell.cell_contents for cell in value.__closure__ or ()]
            defaults = value.__defaults__, value.__kwdefaults__
            return [value.__code__, defaults, closure, self._globals(value)]
        if isinstance(value, type) and is_interactive(value.__module__):
            members = vars(value).items()  # Python keeps docstrings and caches in dunder names
            return [value.__bases__, {k: v for k, v in members if k[-2:] != "__" or callable(v)}]
        if isinstance(value, type | FunctionType):
            if not is_interactive(value.__module__):
                self.imported.append(f"{value.__module__}.{value.__qualname__}")
            return [value.__qualname__, getattr(value, "__wrapped__", None)]
        if isinstance(value, Mapping):
            return list(value.items())
        if isinstance(value, list | tuple):
            return list(value)
        if isinstance(value, set | frozenset):
            return sorted(map(self.text, value))
        if hasattr(type(value), "__array__"):
            return _numbers(value)
        if wrapped := [getattr(value, name) for name in WRAPPED if name in dir(value)]:
            return wrapped
        if type(value).__repr__ is object.__repr__ or hasattr(type(value), "state_dict"):
            return [type(value), getattr(value, "__dict__", None)]
        return [type(value), re.sub(r"0x[0-9a-fA-F]+", "", repr(value))]

    def _globals(self, function: FunctionType) -> dict[str, Any]:
        """The globals that a function reads, other than counters and lists that it fills itself."""
        code, found = function.__code__, {}
        names = list(global_names(code))
        written = {each.argval for each in _instructions(code) if each.opname == "STORE_GLOBAL"}
        written |= {name.partition(".")[0] for name in names if COLLECTING.fullmatch(name)}
        for name, *attributes in (name.split(".") for name in names):
            value = function.__globals__.get(name)
            if isinstance(value, ModuleType):
                self.imported.append(".".join([value.__name__, *attributes]))
            if name not in written or not isinstance(value, int | float | list | set | dict):
                found[name] = value
        return found


def _bytecode(code: CodeType) -> list[Any]:
    """The arguments' names, and the instructions without their lines and offsets."""
    instructions = [each for each in dis.get_instructions(code) if each.opname not in PADDING]
    offsets = [each.offset for each in instructions]
    parts: list[Any] = [code.co_varnames]
    for each in instructions:
        argument = code.co_consts[each.arg or 0] if each.opcode in dis.hasconst else each.argval
        if each.opcode in dis.hasjrel:
            argument = bisect.bisect_left(offsets, argument)
        parts += [each.opname.replace("LOAD_METHOD", "LOAD_ATTR"), argument]
    return parts


def _numbers(value: Any) -> list[Any]:
    import numpy as np  # here, since `runs` needs neither
    import torch

    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().to_dense()
        value = value.float() if value.dtype == torch.bfloat16 else value
    array = np.asarray(value)
    numbers = array.tolist() if array.dtype.hasobject else hashlib.sha256(array.tobytes()).digest()
    return [str(array.dtype), array.shape, numbers]
