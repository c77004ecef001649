"""A generated project's entry points. Each imports what it needs, so `--help` loads no torch."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from .package import Package

if TYPE_CHECKING:
    from torch import nn

    from .commands.outcome import Outcome, TrainOutcome
    from .config import Config


class Project:
    """Binds the engine to a package, given by its name, and to its class in `objective`."""

    def __init__(self, name: str, objective: str) -> None:
        self._package = Package(name, objective)

    def main(self) -> int:
        """Runs the command in `sys.argv`, and returns its exit status."""
        from .cli import main

        return main(self._package)

    def load_config(self, path: str | Path, overrides: Sequence[str] = ()) -> "Config":
        """Reads a config file and those that it extends. Any mistake raises an InputError."""
        from .config import load_config

        return load_config(self._package, path, overrides)

    def train(
        self,
        config: "Config",
        virtual_gpus: int | None = None,
        fresh: bool = False,
        *,
        nodes: int = 1,
        memory: int | str | None = None,
        shapes_only: bool = False,
    ) -> "TrainOutcome":
        """Trains, or continues the run in `config.run_dir`. `fresh` moves an earlier one aside."""
        from .commands.train import train

        return train(self._own(config), virtual_gpus, fresh, nodes, memory, shapes_only)

    def load_model(
        self, checkpoint: str | Path, overrides: Sequence[str] = (), trust: bool = False
    ) -> "nn.Module":
        """The trained network, built from the checkpoint's config: on the CPU, and in eval mode.

        `trust` lets the checkpoint call any function.
        """
        from .building.trained import load_network, read_config

        return load_network(read_config(self._package, checkpoint, overrides, trust), checkpoint)

    def check(self, config: "Config") -> "Outcome":
        """Looks for multi-GPU bugs, as the command does. The result has a `status` and a `text`."""
        from .commands.check import check

        return check(self._own(config))

    def has_noise(self, config: "Config") -> bool:
        """Whether the objective draws random numbers, such as dropout, that follow the split."""
        from .preflight import has_noise

        return has_noise(self._own(config))

    def _own(self, config: "Config") -> "Config":
        config = copy.copy(config)
        config.package = self._package
        return config
