"""Builds a LightningModule and a LightningDataModule, and sets them up as a Trainer would."""

import hashlib
import inspect
import os
import tempfile
from pathlib import Path
from typing import Any

from filelock import FileLock

from ...failures import InputError
from ..config import Config, build, locate
from ..config.schema import Block
from ..training.lightning_module.overrides import (
    TRANSFER_HOOKS,
    is_lightning_module,
    overrides,
    refuse_unsupported,
)
from ..training.randomness.global_state import restoring_global_state
from ..training.randomness.seeding import seed_all
from .weightless import build_weightless, weightless_if_asked

# Together with the parent process, these tell one launch of the ranks from another.
LAUNCH = ("RENDEZVOUS", "TORCHELASTIC_RUN_ID", "MASTER_PORT", "SLURM_JOB_ID", "SLURM_STEP_ID")
_classes: dict[str, type] = {}


def trains_itself(config: Config) -> bool:
    """Whether `model` is a LightningModule with a `training_step` that nothing else calls."""
    if config.has_first_rules or config.objective is not None:
        return False
    kind = locate(config.model, "model")
    if not inspect.isclass(kind):
        if config.loss is not None:
            return False
        kind = _built_class(config.model)
    is_called = "training_step" in config.package.objective_class.forward.__code__.co_names
    return is_lightning_module(kind) and overrides(kind, "training_step") and not is_called


@restoring_global_state()
def _built_class(block: Block) -> type:
    """Only calling a function shows what it returns. That is remembered, as it may be slow."""
    if repr(block) not in _classes:
        _classes[repr(block)] = type(build_weightless(lambda: build(block, "model")))
    return _classes[repr(block)]


@weightless_if_asked
def build_lightning_module(config: Config, stage: str, datamodule: Any = None) -> Any:
    """Returns its objective. `stage` is Lightning's: "fit" or "test"."""
    from ..training.lightning_module.objective import ModuleObjective
    from ..training.lightning_module.view import TrainerView

    seed_all(config.seed, "model")
    model, view = build(config.model, "model"), TrainerView(config)
    refuse_unsupported(model)
    _refuse_what_it_replaces(config, model)
    view.datamodule, view.owner = datamodule, datamodule or (None if config.data.train else model)
    objective = ModuleObjective(model, view)
    objective.evaluation = "test" if stage == "test" else "val"
    _prepare_data(config, model)
    seed_all(config.seed, "model", "setup")
    model.setup(stage)
    model.configure_model()
    objective.find_layers()
    return objective


def build_data_module(config: Config, stage: str, prepare: bool = True) -> Any:
    from ..training.lightning_module.view import TrainerView

    seed_all(config.seed, "data")
    datamodule = build(config.data.module, "data")
    name = type(datamodule).__name__
    if not all(hasattr(datamodule, hook) for hook in ("prepare_data", "train_dataloader")):
        raise InputError(f"data._target_ must be a LightningDataModule. Put {name} in data.train.")
    unused = [hook for hook in TRANSFER_HOOKS if overrides(datamodule, hook)]
    if unused and not trains_itself(config):
        raise InputError(f"{name}.{unused[0]} runs only with a LightningModule as the model.")
    datamodule.trainer = TrainerView(config)
    if prepare:
        _prepare_data(config, datamodule)
    seed_all(config.seed, "data", "setup")
    datamodule.setup(stage)
    return datamodule


def _refuse_what_it_replaces(config: Config, model: Any) -> None:
    keys = ["loss", "metrics", "optimizers"]
    if overrides(model, "configure_optimizers"):
        keys += ["optimizer", "scheduler", "param_groups"]
    elif config.optimizer is None:
        raise InputError(f"{type(model).__name__} has no configure_optimizers: set optimizer.")
    if given := [key for key in keys if getattr(config, key)]:
        raise InputError(
            f"model is a LightningModule, and {type(model).__name__}.training_step and its other "
            f"hooks take the place of {', '.join(given)}. Remove that from the config, or add: "
            + " ".join(f"{key}=null" for key in given)
        )


def _prepare_data(config: Config, owner: Any) -> None:
    """Runs the hook once on each node. The ranks have no process group yet, so a lock decides."""
    if not overrides(owner, "prepare_data"):
        return
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        owner.prepare_data()
        return
    launch = [type(owner).__name__, os.getcwd(), *map(os.environ.get, LAUNCH)]
    if owner.prepare_data_per_node:
        folder, launch = Path(tempfile.gettempdir()), [*launch, str(os.getppid())]
    else:
        folder = Path(config.run_dir).expanduser().parent
    name = hashlib.sha256(repr([launch, config.model, config.data.module]).encode()).hexdigest()
    done = folder / f".prepared-{name[:16]}"
    with FileLock(done.with_suffix(".lock")):
        if not done.exists():
            owner.prepare_data()
            done.touch()
