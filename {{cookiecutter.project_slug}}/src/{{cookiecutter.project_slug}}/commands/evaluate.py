"""The `evaluate` command: scores a checkpoint on the validation set or the test set."""

import json
from collections.abc import Sequence

from ..config import Config
from ..errors import InputError, warn
from ..training.devices.launch import launch
from ..training.devices.layout import Layout, plan
from ..training.global_state import restoring_global_state
from ..training.numerics import cuda_numerics
from ..training.records.logs import describe, strict_json
from . import Outcome
from .data_report import dataset_warnings
from .held_out import evaluation_warnings
from .parts import build_samples
from .rehearsal import rehearse
from .trained import read_config


@restoring_global_state()
def evaluate(
    checkpoint: str,
    overrides: Sequence[str] = (),
    as_json: bool = False,
    virtual_gpus: int | None = None,
    split: str = "val",
    trust: bool = False,
) -> Outcome:
    """Builds everything from the checkpoint's own config, with `overrides` applied."""
    if split not in ("val", "test"):
        raise InputError(f"the split must be val or test, not {split}.")
    config = read_config(checkpoint, overrides, trust)
    for text in evaluation_warnings(config, split):
        warn(text)
    keys = {override.partition("=")[0].lstrip("+") for override in overrides}
    for key in keys:
        if key.startswith("data.train.") and (meant := key.replace("train", split, 1)) not in keys:
            warn(f"{key} has no effect here. Did you mean {meant}?")
    with rehearse(virtual_gpus, config):
        layout = plan(config.trainer)
        scores = launch(_evaluate_rank, layout, config, checkpoint, split, virtual_gpus)
    if scores is None:
        return Outcome(None)
    return Outcome(json.dumps(strict_json(scores)) if as_json else describe(scores))


def _evaluate_rank(
    layout: Layout, config: Config, checkpoint: str, split: str, virtual_gpus: int | None
) -> dict[str, float]:
    from ..training.engine import validate
    from .preflight import parts_for_evaluation

    with rehearse(virtual_gpus, config), cuda_numerics(config.trainer):
        parts = parts_for_evaluation(config, layout, build_samples(config, split))
        for text in dataset_warnings(parts.val.dataset) if layout.rank == 0 else []:
            warn(text)
        return validate(config, layout, parts, checkpoint)
