"""The training engine: the same result on any number of devices, through any interruption.

It needs the extra `train`. Importing it loads neither torch, Lightning nor OmegaConf. Each part
imports only from later ones, and each folder's `__init__.py` lists its files.

project.py    `Project`, through which a generated package reaches all the rest
cli.py        the command line
commands/     one function for each command
preflight/    trial runs of the objective and the metrics, before the first step
building/     builds and checks the datasets, the objective and the metrics that a config names
training/     the run itself, on Lightning's Trainer
config/       reads, checks and stores a config
package.py    the owner's package, as the engine knows it
system/       signals, the console, atomic writes and the allocator
"""

from ..failures import Failure, HungUp, InputError, Interrupted, Terminated, suggest
from ..installation import require_extra
from .project import Project
from .training.step.counting import count_items

__all__ = [
    "Failure",
    "HungUp",
    "InputError",
    "Interrupted",
    "Project",
    "Terminated",
    "count_items",
    "suggest",
]

require_extra("train", "lightning", "omegaconf")
