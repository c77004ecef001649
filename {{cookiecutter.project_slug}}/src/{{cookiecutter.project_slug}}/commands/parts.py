"""Builds what a config names. Each part is seeded, so every rank builds the same one."""

from typing import Any

from torch import nn

from ..config import Config, build
from ..errors import InputError
from ..training.objective import Objective
from ..training.seeding import seed_all


def build_dataset(config: Config, split: str) -> Any:
    key = f"data.{split}"
    seed_all(config.seed, key)
    dataset = build(getattr(config.data, split), key)
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise InputError(f"{key} must be a map-style dataset, with __len__ and __getitem__.")
    if len(dataset) == 0:
        raise InputError(f"{key} is empty.")
    return dataset


def build_module(config: Config, key: str) -> nn.Module:
    seed_all(config.seed, key)
    module = build(getattr(config, key), key)
    if not isinstance(module, nn.Module):
        raise InputError(f"{key} must be a torch.nn.Module, not {type(module).__name__}.")
    return module


def build_objective(config: Config) -> Objective:
    return Objective(build_module(config, "model"), build_module(config, "loss"))


def build_metrics(config: Config) -> dict[str, Any]:
    blocks = config.metrics or {}
    if "_target_" in blocks:
        return {blocks["_target_"].rpartition(".")[2].lower(): build(blocks, "metrics")}
    if taken := {"loss", "samples"} & blocks.keys():
        raise InputError(f"a metric cannot be called {taken.pop()}.")
    return {name: build(block, f"metrics.{name}") for name, block in blocks.items() if block}
