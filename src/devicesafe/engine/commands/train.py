"""The `train` command."""

import os
import sys
from dataclasses import asdict

from ...failures import InputError
from ..building.data_report import prepare_data
from ..config import Config
from ..config.credentials import conceal_credentials
from ..config.trust import remember_blocks
from ..system.console import forgiving_output
from ..training.devices.launch import launch
from ..training.devices.layout import Layout, check_batch_size, launched, plan
from ..training.devices.numerics import cuda_numerics
from ..training.randomness.global_state import restoring_global_state
from ..training.records.continuing import as_begun
from ..training.records.inputs import targets_in
from .outcome import TrainOutcome
from .rehearsal import rehearse


@restoring_global_state()
def train(config: Config, virtual_gpus: int | None = None, fresh: bool = False) -> TrainOutcome:
    """Trains, or continues the run in `config.run_dir`. Python code can call it repeatedly.

    `fresh` moves an earlier run aside first.
    """
    config = as_begun(config, fresh)
    with rehearse(virtual_gpus, config):
        layout = plan(config.trainer)
        if config.data.train:  # or a loader may still give the batch size
            check_batch_size(config, layout)
        if layout.distributed and not launched():
            _refuse_classes_of_a_notebook(config)
        with forgiving_output():
            result = launch(_train_rank, layout, config, virtual_gpus, fresh)
    return result or TrainOutcome()


def _refuse_classes_of_a_notebook(config: Config) -> None:
    """Each rank is a new process, which can import a script again, but not a notebook's cells."""
    names = [name for name in targets_in(asdict(config)) if name.startswith("__main__.")]
    if names and not os.path.isfile(getattr(sys.modules["__main__"], "__file__", "")):
        raise InputError(
            f"{names[0]} is defined in a notebook, which the processes of other devices cannot "
            "import. Move it into a file, as with %%writefile, or set trainer.devices=1."
        )


def _train_rank(
    layout: Layout, config: Config, virtual_gpus: int | None, fresh: bool
) -> TrainOutcome | None:
    # Imported here, because a process that only starts others needs no Lightning.
    from ..preflight import parts_for_training
    from ..training.run import fit

    conceal_credentials(config)  # this process may not be the one that has read them
    with rehearse(virtual_gpus, config), cuda_numerics(config.trainer):
        config, train_set, val_sets, warnings = prepare_data(config, layout.rank)
        if not train_set.order.forms_batches:
            check_batch_size(config, layout)
        parts, cautions = parts_for_training(config, layout, train_set, val_sets)
        remember_blocks(config)
        result = fit(config, layout, parts, train_set, warnings + cautions, fresh)
    return result and TrainOutcome(result.closing_line, 0, result.summary, result.run_dir)
