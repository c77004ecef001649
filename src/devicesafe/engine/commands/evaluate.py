"""The `evaluate` command: scores a checkpoint on the validation set or the test set."""

import json
from collections.abc import Sequence
from typing import Any

from ...failures import InputError
from ...images import run_rules
from ..building.data_report import build_validation_sets
from ..building.datasets import apply_run_rules
from ..building.held_out import check_test_set
from ..building.listing import check_files
from ..building.moved_data import follow_moved_data
from ..building.trained import read_config
from ..building.weightless import weights_from_rank_0
from ..config import Config
from ..config.parsing import parse_override
from ..package import Package
from ..training.devices.launch import launch
from ..training.devices.layout import Layout, plan
from ..training.devices.numerics import cuda_numerics
from ..training.randomness.global_state import restoring_global_state
from ..training.records.checkpoints import read_checkpoint
from ..training.reporting.logs import describe, strict_json
from .outcome import Outcome
from .rehearsal import Rehearsal, rehearse


@restoring_global_state()
def evaluate(
    package: Package,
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
    config = read_config(package, checkpoint, overrides, trust)
    config.data.inferred = config.data.inferred or {}  # nothing is inferred after training
    apply_run_rules(config)
    saved = read_checkpoint(checkpoint)
    follow_moved_data(config, saved)
    _refuse_settings_without_effect(config, saved["config"]["data"], overrides, split)
    del saved  # it holds the weights
    if split == "test":
        check_test_set(config)
    with rehearse(Rehearsal(virtual_gpus), config):
        layout = plan(config.trainer)
        scores = launch(_evaluate_rank, layout, config, checkpoint, split, virtual_gpus)
    if scores is None:
        return Outcome(None)
    return Outcome(json.dumps(strict_json(scores)) if as_json else describe(scores))


def _refuse_settings_without_effect(
    config: Config, stored: dict[str, Any], overrides: Sequence[str], split: str
) -> None:
    """Refuses a changed argument of the training set that was meant for the scored one."""
    keys = {parse_override(override)[0][:3] for override in overrides}
    for name in sorted(key[2] for key in keys if key[:2] == ("data", "train") and key[2:]):
        is_changed = config.data.train.get(name) != stored["train"].get(name)
        locates_data = name == "root" and (split == "test" or config.data.val != stored["val"])
        if is_changed and not locates_data and ("data", split, name) not in keys:
            text = f"data.train.{name} has no effect here. Did you mean data.{split}.{name}?"
            run_rules.refuse(name, text)


def _evaluate_rank(
    layout: Layout, config: Config, checkpoint: str, split: str, virtual_gpus: int | None
) -> dict[str, float]:
    from ..preflight import parts_for_evaluation
    from ..training.run import validate

    with (
        rehearse(Rehearsal(virtual_gpus), config),
        cuda_numerics(config.trainer),
        weights_from_rank_0(layout),
    ):
        if not (sets := build_validation_sets(config, layout.rank, split)):
            raise InputError("the run has no validation set.")
        for samples in sets.values():
            check_files(samples.dataset, is_training=False)
        parts = parts_for_evaluation(config, layout, sets, split)
        return validate(config, layout, parts, checkpoint)
