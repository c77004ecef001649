import json
import sys
from collections.abc import Sequence

from ..config import Config, restore_config
from ..training.checkpoints import load_weights, read_checkpoint
from ..training.launch import launch
from ..training.layout import Layout, plan
from ..training.logs import describe, strict_json
from . import Outcome
from .parts import build_dataset, build_metrics, build_objective
from .rehearsal import rehearse


def evaluate(
    checkpoint: str,
    overrides: Sequence[str] = (),
    as_json: bool = False,
    virtual_gpus: int | None = None,
) -> Outcome:
    config = restore_config(read_checkpoint(checkpoint)["config"], overrides)
    keys = {override.partition("=")[0] for override in overrides}
    for key in keys:
        if key.startswith("data.train.") and (twin := key.replace("train", "val", 1)) not in keys:
            print(f"warning: {key} has no effect here. Did you mean {twin}?", file=sys.stderr)
    with rehearse(virtual_gpus, config):
        layout = plan(config.trainer)
    scores = launch(_evaluate_rank, layout, config, checkpoint, virtual_gpus)
    if scores is None:
        return Outcome(None)
    return Outcome(json.dumps(strict_json(scores)) if as_json else describe(scores))


def _evaluate_rank(
    layout: Layout, config: Config, checkpoint: str, virtual_gpus: int | None
) -> dict[str, float]:
    from ..training.engine import validate

    with rehearse(virtual_gpus, config):
        objective = build_objective(config)
        load_weights(objective, checkpoint)
        metrics, val_set = build_metrics(config), build_dataset(config, "val")
        return validate(config, layout, objective, metrics, val_set)
