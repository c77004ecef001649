"""Hashes the owner's code that a `_target_` uses, from its files and without importing them.

It follows names from one top-level statement to the next, and through imports. So comments,
docstrings, formatting and definitions that nothing uses do not count.
"""

import ast
import hashlib
import importlib.util
import os
import re
import site
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ....installation import LIBRARY
from ...package import Package
from .cells import describe, global_names, is_interactive

LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
# Code that looks names up as it runs can use any name of its module, or any module of a package.
ANY_NAME = re.compile(r"globals\(|(?<![\w.])eval\(|sys\.modules|__init_subclass__|__subclasses__")
ANY_MODULE = re.compile(r"\b(import_module|__import__)\(")


@dataclass
class Statement:
    """A top-level statement, or one name of an import."""

    text: str
    binds: set[str]  # if none, it runs for its effect
    node: ast.stmt | None = None
    imports: str | None = None


class Module:
    def __init__(self, name: str, path: Path) -> None:
        self.name, self.path = name, path
        self.package = name if path.stem == "__init__" else name.rpartition(".")[0]
        self.file = Path(*self.package.split("."), path.name).as_posix()

    @cached_property
    def statements(self) -> list[Statement]:
        try:
            tree = ast.parse(self.path.read_bytes())
        except SyntaxError as error:
            return [Statement(str(error), set())]
        for node in ast.walk(tree):
            if isinstance(body := getattr(node, "body", None), list):
                body[:] = [each for each in body if not _is_comment(each)] or [ast.Pass()]
        statements = []
        for node in ast.fix_missing_locations(tree).body:
            text = ast.unparse(node)
            if isinstance(node, ast.Import | ast.ImportFrom):
                for name, origin, loaded in self.imports_of(node):
                    statements += [Statement(f"{name} = {origin}", {name}, imports=origin)]
                    statements += [Statement("", set(), imports=f"{loaded}.?")]  # for its effects
            elif not re.match(r"if __name__ == '__main__':|pass$", text):
                statements.append(Statement(text, _bound_names(node), node))
        return statements

    def imports_of(self, node: ast.AST) -> Iterator[tuple[str, str, str]]:
        """Yields each name that an import binds, what it stands for, and what it loads."""
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                yield alias.asname or top, alias.name if alias.asname else top, alias.name
        elif isinstance(node, ast.ImportFrom):
            parents = self.name.split(".") + ["__init__"] * (self.path.stem == "__init__")
            base = ".".join(filter(None, [*parents[: -node.level], node.module]))
            for alias in node.names:
                origin = base if alias.name == "*" else f"{base}.{alias.name}"
                yield alias.asname or alias.name, origin, origin

    def names_used(self, statement: Statement) -> Iterator[str]:
        """Yields the full dotted name of all that the statement refers to."""
        if statement.node is None:
            return
        code = compile(ast.Module([statement.node], []), self.path, "exec")
        yield from (f"{self.name}.{name}" for name in global_names(code))
        for node in ast.walk(statement.node):
            yield from (loaded for _, _, loaded in self.imports_of(node))
        if ANY_NAME.search(statement.text):
            yield self.name
        if ANY_MODULE.search(statement.text):  # its own package, or one that a string names
            named = re.findall(r"'([\w.]+?)\.?['{]", statement.text)
            folders = {self.package: [self.path.parent]} | {name: _places(name) for name in named}
            yield from named
            for package, places in folders.items():
                files = (file for place in places for file in place.glob("*.py"))
                yield from (f"{package}.{file.stem}".lstrip(".") for file in files)


class Source:
    """Reads each file once, so make a new one after an edit."""

    def __init__(self, package: Package) -> None:
        self.package = package
        self.modules: dict[str, Module | None] = {}
        self.texts: dict[str, dict[Module, list[str]]] = {}

    def hashes(self, target: str) -> dict[str, str]:
        """Maps each of the owner's files to a hash of what `target` uses in it."""
        return {
            module.file: hashlib.sha256(ascii(texts).encode()).hexdigest()[:16]
            for module, texts in self.used_by(target).items()
        }

    def used_by(self, target: str) -> dict[Module, list[str]]:
        if target not in self.texts:
            with warnings.catch_warnings(action="ignore"):  # importing the file gives the same
                self.texts[target] = self._follow(target)
        return self.texts[target]

    def _follow(self, target: str) -> dict[Module, list[str]]:
        texts: dict[Module, list[str]] = {}
        pending, visited, used = [target], set(), set()
        if is_interactive(top := target.partition(".")[0]):
            text, pending = describe(target)
            path = Path(getattr(sys.modules[top], "__file__", None) or "__main__")
            texts = {Module(top, path): [text]} if text else {}
        while pending:
            if (name := pending.pop()) in visited:
                continue
            visited.add(name)
            module, attributes = self._split(name)
            if module is None:
                continue
            pending += [f"{module.name.rpartition('.')[0]}.?"]  # its package is imported first
            for statement in module.statements:
                is_named = not attributes or statement.binds & {attributes[0], "*"}
                if statement.binds and not is_named and not self._registers(module, statement):
                    continue
                if statement.imports:
                    rest = attributes if "*" in statement.binds else attributes[1:]
                    rest = rest if statement.binds else []
                    pending.append(".".join([statement.imports, *rest][:20]))  # a cycle ends
                if id(statement) not in used:
                    used.add(id(statement))
                    pending += module.names_used(statement)
        for module in filter(None, self.modules.values()):
            if found := [each for each in module.statements if id(each) in used and each.text]:
                found.sort(key=lambda each: (sorted(each.binds), each.imports or ""))
                texts[module] = list(dict.fromkeys(each.text for each in found))
        return texts

    def _registers(self, module: Module, statement: Statement) -> bool:
        """Whether a decorator may put the definition into a registry, from which it is used."""
        for decorator in getattr(statement.node, "decorator_list", []):
            text = ast.unparse(decorator)
            name = re.split(r"\W", text)[0]
            origins = [each.imports for each in module.statements if name in each.binds]
            if "regist" in text.lower() or any(not o or self._split(o)[0] for o in origins):
                return True
        return False

    def _split(self, name: str) -> tuple[Module | None, list[str]]:
        """Splits a dotted name into one of the owner's modules, and the attributes after it."""
        parts = name.split(".")
        for length in range(len(parts), 0, -1):
            module = ".".join(parts[:length])
            if module in self.modules:
                return self.modules[module], parts[length:]
            if path := next(filter(None, map(_file_at, _places(module))), None):
                self.modules[module] = (
                    Module(module, path) if is_the_owners(path, self.package) else None
                )
                return self.modules[module], parts[length:]
        return None, []


def is_the_owners(path: Path, package: Package) -> bool:
    """Whether a file is the project's, wherever that is installed, or lies outside any library."""
    if path.is_relative_to(package.folder):
        return True
    is_installed = str(path).startswith(LIBRARIES) or "site-packages" in path.parts
    return not (is_installed or path.is_relative_to(LIBRARY))


def _places(module: str) -> list[Path]:
    """Where the module would be, without a suffix. Asking importlib would import its package."""
    top, *below = module.split(".")
    spec = top.isidentifier() and not is_interactive(top) and importlib.util.find_spec(top)
    if not spec:
        return []
    roots = spec.submodule_search_locations or [os.path.splitext(spec.origin or "")[0]]
    return [Path(root, *below).absolute() for root in roots]


def _file_at(place: Path) -> Path | None:
    for file, entry in (
        (place / "__init__.py", place.name),
        (Path(f"{place}.py"), f"{place.name}.py"),
    ):
        if file.is_file() and entry in os.listdir(place.parent):  # macOS would find UNet.py too
            return file
    return None


def _is_comment(node: ast.stmt) -> bool:
    is_constant = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_constant or isinstance(node, ast.Pass)


def _bound_names(node: ast.stmt) -> set[str]:
    """The names that a statement defines, if that is all that it does."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        parts = [part for target in targets for part in ast.walk(target)]
        if not any(isinstance(part, ast.Attribute | ast.Subscript) for part in parts):
            return {part.id for part in parts if isinstance(part, ast.Name)}
    return set()
