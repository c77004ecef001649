"""Builds Lightning's Trainer."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from ....failures import InputError
from ..devices.gpus import disable_nvml_check
from ..devices.layout import Layout
from ..records.checkpoints import write_checkpoint
from ..strategies.choosing import choose_strategy
from .lightning_internals import disable_replaced_features
from .module import Experiment


class _AtomicCheckpointIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: dict, path: Any, storage_options: Any = None) -> None:
        write_checkpoint(checkpoint, Path(path))


def build_trainer(
    module: Experiment, layout: Layout, callbacks: list[Callback], **options: Any
) -> Trainer:
    """Builds a Trainer that leaves launching, sampling and logging to the engine."""
    settings = module.config.trainer
    ranks = TorchElasticEnvironment() if layout.distributed else LightningEnvironment()
    precision: Any = settings.precision
    if layout.accelerator == "cpu":
        disable_nvml_check()
    trainer = Trainer(
        strategy=choose_strategy(settings, layout, module.objective),
        accelerator=layout.accelerator,
        devices=layout.devices if layout.distributed else 1,
        num_nodes=layout.nodes,
        precision=precision,
        deterministic=settings.deterministic,
        callbacks=callbacks,
        plugins=[ranks, _AtomicCheckpointIO()],
        use_distributed_sampler=False,
        inference_mode=False,  # so that an objective can turn gradients on, as in training
        logger=False,
        enable_autolog_hparams=False,
        enable_progress_bar=any(isinstance(callback, ProgressBar) for callback in callbacks),
        enable_model_summary=False,
        **options,
    )
    if trainer.world_size != layout.processes:
        raise InputError(f"{layout.strategy} cannot use {layout.processes} devices.")
    disable_replaced_features(trainer, module)
    trainer.precision_plugin.convert_module(module)  # before float64 weights are loaded into it
    if settings.compile:
        module.objective.compile()
    return trainer


@contextlib.contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hides Lightning's tips on epochs, samplers and launching, but not what callbacks print."""
    levels = {
        logging.getLogger("lightning.pytorch"): logging.WARNING,
        logging.getLogger("lightning.fabric"): logging.WARNING,
        # Importing these twins sends Lightning's messages to their loggers.
        logging.getLogger("pytorch_lightning"): logging.WARNING,
        logging.getLogger("lightning_fabric"): logging.WARNING,
        logging.getLogger("lightning.pytorch.callbacks"): logging.INFO,
    }
    previous = {logger: logger.level for logger in levels}
    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=PossibleUserWarning)
        warnings.filterwarnings("ignore", ".*LeafSpec.* is deprecated")
        for logger, level in levels.items():
            logger.setLevel(level)
            stack.callback(logger.setLevel, previous[logger])
        yield
