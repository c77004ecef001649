from typing import Any

from ..config import Config
from ..training.devices.launch import launch
from ..training.devices.layout import Layout, check_batch_size, plan
from ..training.global_state import restoring_global_state
from ..training.numerics import cuda_numerics
from ..training.records.console import forgiving_output
from . import Outcome
from .data_report import report_data
from .parts import build_metrics, build_objective, build_samples
from .rehearsal import rehearse


class TrainOutcome(Outcome):
    summary: dict[str, Any] | None = None  # what summary.json holds, on rank 0 of a finished run
    run_dir: str | None = None  # on rank 0: where the run went, which may be a sibling folder


@restoring_global_state()
def train(config: Config, virtual_gpus: int | None = None, fresh: bool = False) -> TrainOutcome:
    """Trains, or continues the run in `config.run_dir`. Python code can call it repeatedly.

    `fresh` moves an earlier run aside first.
    """
    with rehearse(virtual_gpus, config):
        layout = plan(config.trainer)
        check_batch_size(config, layout)
        with forgiving_output():
            result = launch(_train_rank, layout, config, virtual_gpus, fresh)
    text, summary, run_dir = result or (None, None, None)
    outcome = TrainOutcome(text)
    outcome.summary, outcome.run_dir = summary, run_dir
    return outcome


def _train_rank(
    layout: Layout, config: Config, virtual_gpus: int | None, fresh: bool
) -> tuple | None:
    # Imported here, because a process that only starts others needs no Lightning.
    from ..training.engine import Parts, fit
    from .preflight import preflight
    from .preflight.metrics import try_metrics
    from .preflight.split_probe import device_and_seconds

    with rehearse(virtual_gpus, config), cuda_numerics(config.trainer):
        train_set, val_set = build_samples(config, "train"), build_samples(config, "val")
        warnings = []
        if layout.rank == 0:
            warnings = report_data(config, train_set.dataset, val_set.dataset)
            cautions = preflight(config, train_set, *device_and_seconds(config, layout))
            warnings += [f"{caution.message} {caution.fix}" for caution in cautions]
        parts = Parts(build_objective(config), build_metrics(config), val_set)
        if layout.rank == 0:
            try_metrics(config, layout, parts)
        result = fit(config, layout, parts, train_set, warnings, fresh)
    return tuple(result) if result else None
