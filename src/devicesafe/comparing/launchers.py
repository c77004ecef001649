"""Makes the second run one process, and keeps it from the first run's rendezvous."""

import inspect
import itertools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

import torch.distributed as dist

from ..watching.hooks import around
from ..watching.link import Refusal, link
from ..watching.setup import Setup

COUNTS_PROCESSES = re.compile(r"world|procs|proc_|gpus|ranks|replicas|devices|^(size|ws|n)$")
TRAINERS = (
    "lightning.pytorch.trainer.trainer:Trainer.__init__",
    "pytorch_lightning.trainer.trainer:Trainer.__init__",
    "lightning.fabric.fabric:Fabric.__init__",
    "lightning_fabric.fabric:Fabric.__init__",
)


class OwnRendezvous:
    """The two runs go side by side, and a script often names a fixed port."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.numbers = setup, itertools.count()

    @around("torch.distributed.distributed_c10d:rendezvous")
    def meet(
        self, original: Callable, url: str, rank: int = -1, world_size: int = -1, **options: Any
    ) -> Iterator:
        known = {"rank": os.environ.get("RANK", -1), "world_size": os.environ.get("WORLD_SIZE", -1)}
        known |= dict(parse_qsl(url.partition("?")[2]))
        rank = int(known["rank"]) if rank == -1 else rank
        size = int(known["world_size"]) if world_size == -1 else world_size
        if size > 1 and self.setup.role == "one_gpu":
            reason = (
                f"the script asks for {size} processes on one GPU too. Take that number from "
                "torch.cuda.device_count(), or from torchrun"
            )
            link.send(Refusal(reason), wait=True)
        if min(rank, size) < 0 or "TORCHELASTIC_RUN_ID" in os.environ:
            return original(url, rank, world_size, **options)
        file = Path(self.setup.folder, f"store{os.environ.get('MASTER_PORT')}-{next(self.numbers)}")
        return iter([(dist.FileStore(str(file), size), rank, size)])


class OneProcess:
    """torchrun is dealt with in `watching/torchrun.py`."""

    @around("torch.multiprocessing.spawn:start_processes", "torch.multiprocessing:start_processes")
    def spawn(
        self,
        original: Callable,
        /,
        fn: Callable,
        args: tuple = (),
        nprocs: int = 1,
        *others: Any,
        **options: Any,
    ) -> Any:
        names = list(inspect.signature(fn).parameters)[1:]
        args = tuple(
            1 if type(value) is int and value == nprocs and COUNTS_PROCESSES.search(name) else value
            for value, name in zip(args, itertools.chain(names, itertools.repeat("")), strict=False)
        )
        return original(fn, args, 1, *others, **options)

    @around(*TRAINERS)
    def make_trainer(self, original: Callable, /, *args: Any, **options: Any) -> None:
        original(*args, **options | {"devices": 1, "num_nodes": 1})
