"""The `train` command."""

import contextlib
import importlib
import os
import sys
import tempfile
from dataclasses import asdict
from typing import Any

from ...failures import InputError
from ...forking import can_fork
from ..building.data_report import prepare_data
from ..building.weightless import weights_from_rank_0
from ..config import Config
from ..config.credentials import conceal_credentials
from ..config.loading import in_folder
from ..config.trust import remember_blocks
from ..system.console import forgiving_output
from ..training.devices.launch import launch, threads_of_a_rank
from ..training.devices.layout import Layout, check_batch_size, launched, plan
from ..training.devices.numerics import cuda_numerics
from ..training.randomness.global_state import restoring_global_state
from ..training.records.continuing import as_begun
from ..training.records.inputs import targets_in
from .outcome import TrainOutcome
from .rehearsal import Rehearsal, lacks_values, rehearse

WITHOUT_VALUES = (
    "The rehearsal has finished, and has kept no files. Its losses and scores are stand-ins, and "
    "it has not tested whether the loss depends on the split."
)


@restoring_global_state()
def train(
    config: Config,
    virtual_gpus: int | None = None,
    fresh: bool = False,
    nodes: int = 1,
    memory: int | str | None = None,
    shapes_only: bool = False,
) -> TrainOutcome:
    """Trains, or continues the run in `config.run_dir`. Python code can call it repeatedly.

    `fresh` moves an earlier run aside first.
    """
    rehearsal = Rehearsal(virtual_gpus, nodes, memory, shapes_only)
    may_fork = virtual_gpus is not None and can_fork()  # which starting CUDA below would deny
    with rehearse(rehearsal, config), contextlib.ExitStack() as stack:
        if shapes_only:
            config = in_folder(config, stack.enter_context(tempfile.TemporaryDirectory()) + "/run")
        config = as_begun(config, fresh)
        layout = plan(config.trainer, nodes)
        if config.data.train:  # or a loader may still give the batch size
            check_batch_size(config, layout)
        if layout.distributed and not launched():
            _refuse_classes_of_a_notebook(config)
        # A fork gets one thread, since OpenMP's do not survive it.
        forks = may_fork and (shapes_only or threads_of_a_rank(layout.processes) == 1)
        if forks:
            importlib.import_module("..training.run", __package__)  # once, for all ranks
        options: dict[str, Any] = {"nodes": rehearsal.node_environments(), "forks": forks}
        with forgiving_output():
            result = launch(_train_rank, layout, config, rehearsal, fresh, **options)
    if result and shapes_only:
        return TrainOutcome(WITHOUT_VALUES)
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
    layout: Layout, config: Config, rehearsal: Rehearsal, fresh: bool
) -> TrainOutcome | None:
    # Imported here, because a process that only starts others needs no Lightning.
    from ..preflight import parts_for_training
    from ..training.run import fit

    conceal_credentials(config)  # this process may not be the one that has read them
    with rehearse(rehearsal, config), cuda_numerics(config.trainer), weights_from_rank_0(layout):
        config, train_set, val_sets, warnings = prepare_data(config, layout.rank)
        if not train_set.order.forms_batches:
            check_batch_size(config, layout)
        parts, cautions = parts_for_training(
            config, layout, train_set, val_sets, not lacks_values()
        )
        remember_blocks(config)
        result = fit(config, layout, parts, train_set, warnings + cautions, fresh)
    return result and TrainOutcome(result.closing_line, 0, result.summary, result.run_dir)
