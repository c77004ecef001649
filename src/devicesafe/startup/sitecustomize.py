"""Python runs this as it starts inside a rehearsal. It enters the simulation once torch is loaded.

Waiting for that import spares the processes that never use torch, and lets a script set its
environment variables first.
"""

import importlib.machinery
import importlib.util
import json
import os
import sys
from types import ModuleType
from typing import Any


class AfterTorch:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch":
            return None
        specs = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, specs), None)
        if spec is not None:
            load = spec.loader.exec_module

            def load_and_simulate(module: ModuleType) -> None:
                sys.meta_path.remove(self)
                load(module)
                simulate(*REHEARSAL)

            spec.loader.exec_module = load_and_simulate
        return spec


def simulate(root: str, count: int, memory: int | str | None, visible: str | None) -> None:
    sys.path.append(root)
    from devicesafe.entering import enter

    enter(count, memory, visible)


def run_hidden_sitecustomize() -> None:
    """Runs the environment's own sitecustomize.py, which this file shadows."""
    later = sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", later)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


REHEARSAL = json.loads(os.environ.get("DEVICESAFE_REHEARSAL", "null"))
if __name__ == "sitecustomize":
    if REHEARSAL and not any(type(finder).__name__ == "AfterTorch" for finder in sys.meta_path):
        sys.meta_path.insert(0, AfterTorch())
    run_hidden_sitecustomize()
