from typing import Any

from ..config import Config
from ..config.credentials import conceal_credentials
from ..config.trust import remember_blocks
from ..training.devices.launch import launch
from ..training.devices.layout import Layout, check_batch_size, plan
from ..training.global_state import restoring_global_state
from ..training.numerics import cuda_numerics
from ..training.records.console import forgiving_output
from ..training.records.continuing import as_begun
from . import Outcome
from .data_report import prepare_data
from .rehearsal import rehearse


class TrainOutcome(Outcome):
    summary: dict[str, Any] | None = None  # what summary.json holds, on rank 0 of a finished run
    run_dir: str | None = None  # on rank 0: where the run went, which may be a sibling folder


@restoring_global_state()
def train(config: Config, virtual_gpus: int | None = None, fresh: bool = False) -> TrainOutcome:
    """Trains, or continues the run in `config.run_dir`. Python code can call it repeatedly.

    `fresh` moves an earlier run aside first.
    """
    config = as_begun(config, fresh)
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
    from ..training.engine import fit
    from .preflight import parts_for_training

    conceal_credentials(config)  # this process may not be the one that has read them
    with rehearse(virtual_gpus, config), cuda_numerics(config.trainer):
        config, train_set, val_set, warnings = prepare_data(config, layout.rank)
        parts, cautions = parts_for_training(config, layout, train_set, val_set)
        remember_blocks(config)
        result = fit(config, layout, parts, train_set, warnings + cautions, fresh)
    return tuple(result) if result else None
