"""Calls a function when a module has been imported, so that we need not import it ourselves."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Callable
from types import ModuleType
from typing import Any


class _Finder:
    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[], None]]] = defaultdict(list)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if not self.waiting.get(name):
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, (other.find_spec(name, path) for other in others)), None)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_call(module: ModuleType) -> None:
                load(module)
                for function in self.waiting.pop(name, ()):
                    function()

            spec.loader.exec_module = load_and_call
        return spec


_finder = _Finder()


def after_import(undo: contextlib.ExitStack, module: str, function: Callable[[], None]) -> None:
    """Calls the function at once if the module is there, and never once `undo` has closed."""
    if module in sys.modules:
        function()
        return
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    waiting = _finder.waiting[module]
    waiting.append(function)
    undo.callback(waiting.remove, function)
