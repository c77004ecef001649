"""Finds multi-GPU bugs on a CPU: virtual GPUs, and a checker that runs a module on them.

The names below need only torch. `devicesafe.engine` trains a project, and `devicesafe.images` reads
its images. Any name that one of these three does not export is private.

Five folders do the work, and each imports only from those before it: `simulator/` gives the virtual
GPUs, `watching/` connects a run's processes to a monitor, `checker/` examines a module,
`detectors/` finds the bugs in a watched run, and `comparing/` holds two runs against each other.
`__main__.py`, `entering.py` and `startup/` are entry points, and the other files serve all five.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .checker.report import Report
    from .checker.schedule import assert_device_safe, check
    from .detectors.session import watch
    from .errors import BadInput, CannotSimulate, DeviceError
    from .findings import Finding
    from .simulator.rehearsal import rehearsal
    from .simulator.session import virtual_gpus
    from .watching.report import RunReport

if "DEVICESAFE_REHEARSAL" in os.environ:
    # This import starts the simulator, which must not find its own modules partly imported.
    import torch  # noqa: F401

__all__ = [
    "BadInput",
    "CannotSimulate",
    "DeviceError",
    "Finding",
    "Report",
    "RunReport",
    "assert_device_safe",
    "check",
    "rehearsal",
    "virtual_gpus",
    "watch",
]
_MODULES = {
    ".checker.report": ["Report"],
    ".checker.schedule": ["assert_device_safe", "check"],
    ".detectors.session": ["watch"],
    ".errors": ["BadInput", "CannotSimulate", "DeviceError"],
    ".findings": ["Finding"],
    ".simulator.rehearsal": ["rehearsal"],
    ".simulator.session": ["virtual_gpus"],
    ".watching.report": ["RunReport"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Imports on first use, so that `--help` needs no torch, and a real run no simulator."""
        if name == "__version__":
            return importlib.import_module(".installation", __name__).version()
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(module, __name__), name)
        raise AttributeError(f"module 'devicesafe' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
