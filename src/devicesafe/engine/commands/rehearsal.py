"""`--virtual-gpus`: runs a command on virtual GPUs, under the detectors of `devicesafe run`."""

import contextlib
import sys
from collections.abc import Iterator

from ...failures import Failure, InputError
from ..config import Config


@contextlib.contextmanager
def rehearse(gpus: int | None, config: Config) -> Iterator[None]:
    """Runs the block on `gpus` virtual GPUs, and prints the findings. None means real devices.

    A command enters it twice: around the launch, and again in each rank. The outer call collects
    and prints the findings of all ranks. The inner one turns a spawned rank's simulator errors into
    failures that the launcher can report.
    """
    if gpus is None:
        yield
        return
    if gpus < 1:
        raise InputError(f"--virtual-gpus must be at least 1, not {gpus}.")
    if config.trainer.compile:
        raise InputError("virtual GPUs cannot simulate torch.compile. It runs on the plain CPU.")
    import devicesafe  # here, so that real runs never import the simulator

    class DeviceFailure(Failure, devicesafe.DeviceError):
        """Its finding has been shown, so the command needs no traceback."""

    report = devicesafe.RunReport()
    try:
        with devicesafe.watch(gpus) as report:
            yield
    except devicesafe.CannotSimulate as error:
        raise InputError(str(error)) from None
    except (Failure, devicesafe.DeviceError) as error:
        if not report.errors:
            raise
        raise DeviceFailure(
            "the run would fail on GPUs.", getattr(error, "rule", "other")
        ) from error
    finally:
        if report.findings:
            print(report, file=sys.stderr)
    if report.errors:
        raise Failure("the run has finished, but would go wrong on GPUs.")
