"""FILE.py:name on the command line."""

import importlib.util
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import BadInput, CannotSimulate, DeviceError
from ..places import model_lines, unwound


@dataclass
class Target:
    """Calls a class or function of a file, imported only then and so inside the simulation."""

    file: Path
    name: str

    @classmethod
    def parse(cls, text: str) -> "Target":
        file, _, name = text.rpartition(":")
        if not file.endswith(".py") or not name.isidentifier():
            raise BadInput(f"expected FILE.py:name, not {text!r}")
        if not Path(file).is_file():
            raise BadInput(f"no such file: {file}")
        return cls(Path(file).resolve(), name)

    def __call__(self) -> Any:
        try:
            found = getattr(_import(self.file), self.name, None)
        except (DeviceError, CannotSimulate):
            raise
        except (Exception, SystemExit) as error:
            line = "".join(f" at {place}" for place in list(model_lines(unwound(error)))[:1])
            cause = f"{type(error).__name__}{line}: {error}".splitlines()[0]
            raise BadInput(f"cannot import {self.file.name}: {cause}") from error
        if not callable(found):
            raise BadInput(f"{self.file.name} has no class or function named {self.name}")
        return found()


def _import(file: Path) -> ModuleType:
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("__file__") == str(file):
            return module
    root = file.parent
    while (root / "__init__.py").is_file():  # in a package, whose relative imports must work
        root = root.parent
    sys.path[:0] = [str(root), str(Path.cwd())]
    name = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    if root != file.parent:
        return importlib.import_module(name)
    spec: Any = importlib.util.spec_from_file_location(name + "_" * (name in sys.modules), file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
