"""`--virtual-gpus`: runs a command on virtual GPUs, under the detectors of `devicesafe run`."""

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from ...failures import Failure, InputError
from ...installation import LIBRARY
from ..config import Config


@dataclass(frozen=True)
class Rehearsal:
    gpus: int | None = None  # on each node. None means real devices
    nodes: int = 1
    memory: int | str | None = None
    shapes_only: bool = False

    def __post_init__(self) -> None:
        if self.gpus is None and (self.nodes != 1 or self.memory is not None or self.shapes_only):
            raise InputError("--nodes, --memory and --shapes-only need --virtual-gpus N.")
        for flag, count in ("--virtual-gpus", self.gpus), ("--nodes", self.nodes):
            if count is not None and count < 1:
                raise InputError(f"{flag} must be at least 1, not {count}.")

    def node_environments(self) -> list[dict[str, str]]:
        """Each virtual node's variables. Call it inside `rehearse`."""
        if self.nodes == 1:
            return [{}]
        from ...watching.nodes import node_variables
        from ...watching.setup import Setup

        return [node_variables(Setup.of_this_process(), node) for node in range(self.nodes)]


def lacks_values() -> bool:
    """Whether this process runs with --shapes-only, be it the command's or `devicesafe run`'s."""
    if "DEVICESAFE_MONITOR" not in os.environ:
        return False
    from ...watching.setup import Setup

    return Setup.of_this_process().shapes_only


@contextlib.contextmanager
def rehearse(rehearsal: Rehearsal, config: Config) -> Iterator[None]:
    """Runs the block on the rehearsal's virtual GPUs, if it has any, and prints the findings.

    A command enters it twice: around the launch, and again in each rank. The outer call collects
    and prints the findings of all ranks. The inner one turns a spawned rank's simulator errors into
    failures that the launcher can report.
    """
    if rehearsal.gpus is None:
        yield
        return
    if config.trainer.compile:
        raise InputError("virtual GPUs cannot simulate torch.compile. It runs on the plain CPU.")
    import devicesafe  # here, so that real runs never import the simulator

    class DeviceFailure(Failure, devicesafe.DeviceError):
        """Its finding has been shown, so the command needs no traceback."""

    report = devicesafe.RunReport()
    try:
        with devicesafe.watch(
            rehearsal.gpus,
            rehearsal.memory,
            nodes=rehearsal.nodes,
            shapes_only=rehearsal.shapes_only,
        ) as report:
            yield
    except (devicesafe.CannotSimulate, devicesafe.BadInput) as error:
        raise InputError(str(error)) from None
    except (Failure, devicesafe.DeviceError) as error:
        if not report.errors:
            raise
        raise DeviceFailure(
            "the run would fail on GPUs.", getattr(error, "rule", "other")
        ) from error
    finally:
        # The engine reads values only to log and to validate, so its own lines would be noise.
        report.assumed = {at: what for at, what in report.assumed.items() if not _is_entry(at.file)}
        if report.findings or (report.answers_about_size and report.memory):
            print(report, file=sys.stderr)
    if report.errors:
        raise Failure("the run has finished, but would go wrong on GPUs.")


def _is_entry(file: str) -> bool:
    """Whether a line is the library's, or the one in the project that has called it."""
    return file.startswith(str(LIBRARY)) or os.path.basename(file) == "__main__.py"
