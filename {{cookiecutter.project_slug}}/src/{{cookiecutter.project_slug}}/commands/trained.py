"""The config and the network of a checkpoint."""

from collections.abc import Sequence
from pathlib import Path

from torch import nn

from ..config import Config, restore_config
from ..training.checkpoints import load_weights, read_checkpoint
from ..training.global_state import restoring_global_state
from ..training.records.provenance import warn_of_changed_source
from .parts import build_module


def read_config(checkpoint: str | Path, overrides: Sequence[str]) -> Config:
    saved = read_checkpoint(checkpoint)
    config = restore_config(saved["config"], overrides)
    run_folder = Path(checkpoint).expanduser().parent.parent
    remedy = "Its weights now run in other code than they were trained in."
    warn_of_changed_source(run_folder, saved.get("global_step", 0), remedy)
    return config


def build_network(config: Config) -> nn.Module:
    """In float32, unless the run was in float64."""
    network = build_module(config, "model")
    return network.double() if config.trainer.precision.startswith("64") else network


@restoring_global_state()
def load_network(config: Config, checkpoint: str | Path) -> nn.Module:
    load_weights(network := build_network(config), checkpoint, prefix="model.")
    return network.eval()
