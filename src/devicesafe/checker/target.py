"""Parses a class or function from the command line, with its arguments."""

import ast
import copy
import importlib.util
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ..errors import BadInput, CannotSimulate, DeviceError
from ..places import model_lines, owner, traceback_frames

_NAME = r"(?!\d)\w+(?:\.(?!\d)\w+)*"
_TARGET = re.compile(rf"(.+?\.py|{_NAME})::?({_NAME})\s*(?:\((.*)\))?", re.DOTALL)
_DOTTED = re.compile(rf"({_NAME})\.((?!py$)\w+)\s*(?:\((.*)\))?", re.DOTALL)
_WORDS = {"true": True, "false": False, "none": None, "null": None}


@dataclass
class Target:
    """Calls FILE.py:name or package.module:name.

    It is imported at the call, so that its module-level code runs on virtual GPUs.
    """

    source: Path | str  # a file, or a module's name
    name: str
    args: list = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: str, *words: str) -> "Target":
        """Arguments go in parentheses after the name, or follow it as separate words."""
        if not (match := _TARGET.fullmatch(text.strip()) or _DOTTED.fullmatch(text.strip())):
            raise BadInput(f"expected FILE.py:name or package.module:name, not {text!r}")
        source, name, call = match.groups()
        if source.endswith(".py") and not Path(source).is_file():
            raise BadInput(f"no such file: {source}")
        target = cls(Path(source).resolve() if source.endswith(".py") else source, name)
        for key, value in [*_parse_call(call or ""), *map(_parse_word, words)]:
            if key is None:
                target.args.append(value)
            elif key in target.kwargs:
                raise BadInput(f"{name} is given {key} twice")
            else:
                target.kwargs[key] = value
        return target

    def __call__(self) -> Any:
        function = self._find()
        try:
            return function(*copy.deepcopy(self.args), **copy.deepcopy(self.kwargs))
        except (DeviceError, CannotSimulate):
            raise
        except Exception as error:
            if self.args or self.kwargs:
                message = f"cannot call {self.name} with these arguments: {_describe(error)}"
                raise BadInput(message) from error
            if any(owner(place.file) == "user" for place in model_lines(traceback_frames(error))):
                raise  # a fault of the user's code, which gets a finding
            message = f"cannot call {self.name} without arguments: {_describe(error)}"
            raise BadInput(message) from error

    def _find(self) -> Any:
        label = self.source.name if isinstance(self.source, Path) else self.source
        try:
            found: Any = _import(self.source)
            for part in self.name.split("."):  # a lazy package may import its submodule here
                found = getattr(found, part, None)
        except (DeviceError, CannotSimulate):
            raise
        except (Exception, SystemExit) as error:
            raise BadInput(f"cannot import {label}: {_describe(error)}") from error
        if not callable(found):
            raise BadInput(f"{label} has no class or function named {self.name}")
        return found


def is_target(word: str) -> bool:
    return bool(_TARGET.fullmatch(word))


def _describe(error: BaseException) -> str:
    line = "".join(f" at {place}" for place in list(model_lines(traceback_frames(error)))[:1])
    return f"{type(error).__name__}{line}: {error}".splitlines()[0]


def _parse_call(arguments: str) -> list[tuple[str | None, Any]]:
    try:
        match ast.parse(f"f({arguments})", mode="eval").body:
            case ast.Call(ast.Name(), args, keywords) if all(each.arg for each in keywords):
                named = [(each.arg, _evaluate(each.value)) for each in keywords]
                return [*((None, _evaluate(node)) for node in args), *named]
    except (SyntaxError, ValueError, TypeError):
        pass
    raise BadInput(f"expected Python literals as arguments, not {f'({arguments})'!r}")


def _parse_word(word: str) -> tuple[str | None, Any]:
    """Parses `value` or `key=value`. Plain text is a string, since the shell removes quotes."""
    key, equals, text = word.partition("=")
    named = bool(equals) and key.isidentifier()
    text = (text if named else word).strip().removesuffix(",")
    try:
        value = _evaluate(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, TypeError):
        if not text or re.search(r"""[][(){}'"=]""", text):
            raise BadInput(f"expected a Python literal or key=literal, not {word!r}") from None
        value = text
    return key if named else None, value


def _evaluate(node: ast.expr) -> Any:
    match node:
        case ast.Name(word):
            return _WORDS.get(word.lower(), word)
        case ast.Attribute(ast.Name("torch"), name) if type(vars(torch).get(name)) is torch.dtype:
            return vars(torch)[name]
    return ast.literal_eval(node)


def _import(source: Path | str) -> ModuleType:
    if isinstance(source, str):
        if str(Path.cwd()) not in sys.path:  # `python -m` adds it, but a console script does not
            sys.path.insert(0, str(Path.cwd()))
        return importlib.import_module(source)
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("__file__") == str(source):
            return module
    root = source.parent
    while (root / "__init__.py").is_file():  # in a package, whose relative imports must work
        root = root.parent
    sys.path[:0] = [str(root), str(Path.cwd())]
    name = ".".join(source.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    if root != source.parent:
        return importlib.import_module(name)
    if name in sys.modules:  # another module has this name
        name += "_"
    spec: Any = importlib.util.spec_from_file_location(name, source)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
