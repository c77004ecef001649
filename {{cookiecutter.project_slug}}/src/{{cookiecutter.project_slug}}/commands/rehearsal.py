"""`--virtual-gpus`."""

import contextlib
from collections.abc import Iterator

from ..config import Config
from ..errors import InputError


@contextlib.contextmanager
def rehearse(gpus: int | None, config: Config) -> Iterator[None]:
    if gpus is None:
        yield
        return
    if gpus < 1:
        raise InputError(f"--virtual-gpus must be at least 1, not {gpus}.")
    if config.trainer.compile:
        raise InputError("virtual GPUs cannot simulate torch.compile. It runs on the plain CPU.")
    from .. import devicesafe  # here, so that real runs never import the simulator

    try:
        with devicesafe.virtual_gpus(gpus):
            yield
    except devicesafe.CannotSimulate as error:
        raise InputError(str(error)) from None
