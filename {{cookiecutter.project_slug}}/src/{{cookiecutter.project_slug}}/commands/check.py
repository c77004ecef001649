from functools import partial
from typing import Any

import torch
from torch import nn

from .. import devicesafe
from ..config import Config, build
from ..errors import InputError
from ..training.batches import collate
from . import Outcome
from .parts import build_dataset, build_metrics, build_objective


def check(config: Config, as_json: bool = False) -> Outcome:
    # Bad input must surface here: inside the checker it would look like a fault of the model.
    make_inputs = partial(_batch, config)
    make_inputs()
    collate(build_dataset(config, "val"), [0], (config.seed, "val"))
    build_metrics(config)
    build(config.optimizer, "optimizer", [nn.Parameter(torch.zeros(2, 2))])
    try:
        with devicesafe.virtual_gpus(1):
            build_objective(config)
    except InputError:
        raise
    except Exception:
        pass  # the checker meets it again, and names the line
    try:
        report = devicesafe.check(partial(build_objective, config), make_inputs)
    except (devicesafe.CannotSimulate, devicesafe.BadInput) as error:
        raise InputError(str(error)) from None
    return Outcome(report.to_json() if as_json else str(report), report.exit_status)


def _batch(config: Config) -> tuple[Any, Any]:
    """Eight real samples: two for each of four replicas, which BatchNorm needs."""
    dataset = build_dataset(config, "train")
    return collate(dataset, [index % len(dataset) for index in range(8)], (config.seed, 0))
