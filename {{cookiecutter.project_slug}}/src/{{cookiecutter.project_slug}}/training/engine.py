"""Puts the Trainer together, to fit or to validate."""

import contextlib
import logging
import warnings
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from ..config import Config, build
from ..errors import InputError
from .allocator import keep_freed_memory
from .batches import train_loader, val_loader
from .checkpoints import load_weights, write_checkpoint
from .group import process_group
from .layout import Layout
from .logs import describe
from .module import Experiment
from .objective import Objective
from .run_folder import RunFolder
from .stopping import StopSignals
from .strategies import choose_strategy
from .supervisor import Supervisor


def fit(
    config: Config,
    layout: Layout,
    objective: Objective,
    metrics: dict[str, Any],
    train_set: Any,
    val_set: Any,
) -> str:
    """Trains to `max_steps` from wherever the run folder stands, and returns the closing line."""
    settings, folder = config.trainer, RunFolder(config, len(train_set))
    if config.drop_last and len(train_set) < config.batch_size:
        raise InputError(f"drop_last leaves no batch of data.train's {len(train_set)} samples.")
    if config.init_from and not folder.last.exists():
        load_weights(objective.model, config.init_from, prefix="model.")
    if layout.accelerator == "cpu":
        keep_freed_memory()
    with contextlib.ExitStack() as stack:
        group = stack.enter_context(process_group(layout, settings.timeout))
        module = Experiment(config, objective, metrics, val_set, group)
        module.configure_optimizers()  # so that bad arguments fail before the folder is made
        supervisor = Supervisor(folder, layout, StopSignals(group))
        callbacks = _build_all(settings.callbacks, "trainer.callbacks", Callback)
        loggers = _build_all(settings.loggers, "trainer.loggers", Logger)
        trainer = _trainer(
            module,
            layout,
            callbacks=[*callbacks, supervisor],
            default_root_dir=folder.path,
            max_steps=settings.max_steps,
            accumulate_grad_batches=settings.accumulate_grad_batches,
            gradient_clip_val=settings.gradient_clip_val,
            val_check_interval=settings.val_check_interval * settings.accumulate_grad_batches,
            check_val_every_n_epoch=None,
            log_every_n_steps=settings.log_every_n_steps,
            num_sanity_val_steps=0,
        )

        position = stack.enter_context(folder.claim()) if layout.rank == 0 else None
        start, finished = group.from_first(position)
        if finished:
            return (
                f"The run in {folder.path} has already finished, at step {start}. "
                "Raise trainer.max_steps to extend it, or set another run_dir."
            )
        if layout.rank == 0:
            print(_opening_line(config, layout, start), flush=True)
        # purge_step hides what a killed run had logged after its last checkpoint.
        board = TensorBoardLogger(folder.path, "", "tensorboard", purge_step=start + 1)
        trainer.loggers = [board, *loggers]
        stack.enter_context(supervisor.signals)
        stack.callback(supervisor.close)
        stack.callback(trainer.fit_loop.teardown)  # ends the workers after an error in validation
        loaders = (
            train_loader(train_set, config, layout, start),
            val_loader(val_set, config, layout),
        )
        trainer.fit(module, *loaders, ckpt_path=folder.last if start else None, weights_only=True)
    return (
        f"Finished {trainer.global_step} steps: {describe(module.scores, module.baseline)}. "
        f"Results are in {folder.path}"
    )


def validate(
    config: Config, layout: Layout, objective: Objective, metrics: dict[str, Any], val_set: Any
) -> dict[str, float]:
    with process_group(layout, config.trainer.timeout) as group:
        module = Experiment(config, objective, metrics, val_set, group)
        trainer = _trainer(module, layout, enable_checkpointing=False)
        trainer.validate(module, val_loader(val_set, config, layout), verbose=False)
    return module.scores


class _AtomicCheckpointIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: dict, path: Any, storage_options: Any = None) -> None:
        write_checkpoint(checkpoint, Path(path))


def _trainer(module: Experiment, layout: Layout, **options: Any) -> Trainer:
    settings = module.config.trainer
    # Lightning's tips concern epochs, samplers and launching, which we handle.
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", ".*LeafSpec.* is deprecated")
    ranks = TorchElasticEnvironment() if layout.distributed else LightningEnvironment()
    precision: Any = settings.precision
    trainer = Trainer(
        strategy=choose_strategy(settings, layout),
        accelerator=layout.accelerator,
        devices=layout.devices if layout.distributed else 1,
        num_nodes=layout.nodes,
        precision=precision,
        deterministic=settings.deterministic,
        plugins=[ranks, _AtomicCheckpointIO()],
        use_distributed_sampler=False,
        logger=False,
        enable_autolog_hparams=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    if trainer.world_size != layout.processes:
        raise InputError(f"{layout.strategy} cannot use {layout.processes} devices.")
    # The ranks run already, and stopping.py handles signals. Lightning's handler can hang them,
    # and its poll waits for the GPU at every step. It has no public switch for any of this.
    private: Any = trainer
    private.strategy._launcher = None
    private._signal_connector.register_signal_handlers = lambda: None
    private.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None
    trainer.precision_plugin.convert_module(module)  # before float64 weights are restored into it
    if settings.compile:
        module.objective.compile()
    return trainer


def _build_all(blocks: Any, key: str, kind: type) -> list[Any]:
    if isinstance(blocks, dict) and "_target_" not in blocks:
        named = blocks
    else:
        named = dict(enumerate(blocks if isinstance(blocks, list) else [blocks]))
    built = [build(block, f"{key}.{name}") for name, block in named.items() if block]
    if not all(isinstance(item, kind) for item in built):
        raise InputError(f"every block in {key} must be a Lightning {kind.__name__}.")
    return built


def _opening_line(config: Config, layout: Layout, start: int) -> str:
    hands = layout.devices * layout.nodes * config.trainer.accumulate_grad_batches
    opening = f"Continuing from step {start}" if start else "Training"
    return (
        f"{opening}: strategy {layout.strategy}, "
        f"{layout.nodes} node(s), {layout.devices} {layout.accelerator} device(s) per node, "
        f"batch {config.batch_size // hands} per device, {config.batch_size} per step"
    )
