"""The owner's Python package, as the engine knows it."""

import importlib.util
import pkgutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Package:
    name: str
    objective: str  # the dotted name of its `Objective`, like a `_target_`

    @cached_property
    def folder(self) -> Path:
        spec = importlib.util.find_spec(self.name)
        assert spec and spec.origin
        return Path(spec.origin).parent

    @property
    def objective_class(self) -> Any:
        return pkgutil.resolve_name(self.objective)
