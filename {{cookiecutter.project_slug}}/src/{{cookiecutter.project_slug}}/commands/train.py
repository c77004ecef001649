from typing import Any

from ..config import Config
from ..training.devices.launch import launch
from ..training.devices.layout import Layout, check_batch_size, plan
from ..training.global_state import restoring_global_state
from ..training.numerics import cuda_numerics
from ..training.records.console import forgiving_output
from . import Outcome
from .parts import build_metrics, build_objective, build_samples
from .rehearsal import rehearse


class TrainOutcome(Outcome):
    summary: dict[str, Any] | None = None  # what summary.json holds, on rank 0 of a finished run


@restoring_global_state()
def train(config: Config, virtual_gpus: int | None = None) -> TrainOutcome:
    """Trains, or continues the run in `config.run_dir`. Python code can call it repeatedly."""
    with rehearse(virtual_gpus, config):
        layout = plan(config.trainer)
        check_batch_size(config, layout)
        with forgiving_output():
            text, summary = launch(_train_rank, layout, config, virtual_gpus) or (None, None)
    outcome = TrainOutcome(text)
    outcome.summary = summary
    return outcome


def _train_rank(layout: Layout, config: Config, virtual_gpus: int | None) -> tuple | None:
    # Imported here, because a process that only starts others needs no Lightning.
    from ..training.engine import Parts, fit
    from .preflight import preflight

    with rehearse(virtual_gpus, config), cuda_numerics(config.trainer):
        train_set, val_set = build_samples(config, "train"), build_samples(config, "val")
        cautions = preflight(config, train_set, layout.device) if layout.rank == 0 else []
        parts = Parts(build_objective(config), build_metrics(config), val_set)
        warnings = [f"{caution.message} {caution.fix}" for caution in cautions]
        result = fit(config, layout, parts, train_set, warnings)
    return tuple(result) if result else None
