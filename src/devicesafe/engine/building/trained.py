"""Loads the config and the network of a checkpoint."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..config import Config, restore_config
from ..package import Package
from ..training.randomness.global_state import restoring_global_state
from ..training.records.checkpoints import load_weights, read_checkpoint
from ..training.records.provenance import warn_of_changed_source
from .lightning_parts import trains_itself
from .parts import build_module


def read_config(
    package: Package, checkpoint: str | Path, overrides: Sequence[str], trust: bool = False
) -> Config:
    """Returns the checkpoint's config, and warns if the source has changed since it trained."""
    saved = read_checkpoint(checkpoint)
    config = restore_config(package, saved["config"], overrides, trust, checkpoint)
    run_folder = Path(checkpoint).expanduser().parent.parent
    remedy = "The weights were trained with the earlier code, so results may differ."
    warn_of_changed_source(package, run_folder, saved.get("global_step", 0), remedy)
    return config


def build_network(config: Config) -> nn.Module:
    """Builds the model with fresh weights: in float64 if the run was, and else in float32."""
    network: Any = build_module(config, "model")
    if trains_itself(config):
        network.configure_model()
    return network.double() if config.trainer.precision.startswith("64") else network


@restoring_global_state()
def load_network(config: Config, checkpoint: str | Path) -> nn.Module:
    load_weights(network := build_network(config), checkpoint, prefix="model.")
    if trains_itself(config):
        from ..training.lightning_module.saved_state import restore_module  # imports Lightning

        restore_module(network, read_checkpoint(checkpoint), torch.device("cpu"))
    return network.eval()
