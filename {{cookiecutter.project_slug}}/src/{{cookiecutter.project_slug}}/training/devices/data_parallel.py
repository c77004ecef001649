"""DataParallel, which Lightning no longer has: one process, and a thread for each GPU."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities import move_data_to_device
from torch import nn

from ..loading.batches import MicroBatch
from ..seeding import SeedKey, seed_replica
from ..step.calling import Output
from .usage import ParameterUsage


class DataParallelStrategy(SingleDeviceStrategy):
    """Runs a replica of the objective on each GPU. Lightning sees a single device.

    It uses `replicate` and `parallel_apply`, as `nn.DataParallel` does. It needs no scatter: each
    replica's micro-batch is collated separately, so lists and strings work as inputs.
    """

    def __init__(self) -> None:
        super().__init__("cuda:0")
        self.usage = ParameterUsage()

    def run(
        self,
        objective: nn.Module,
        call: Callable[[nn.Module, MicroBatch], Output],
        micro_batches: list[MicroBatch],
        seeds: list[SeedKey],
    ) -> list[Output]:
        """Calls a replica on each micro-batch, and returns the outputs on the first GPU."""
        gpus = list(range(len(micro_batches)))
        replicas = [objective]
        if len(gpus) > 1:
            replicas = nn.parallel.replicate(objective, gpus, detach=not torch.is_grad_enabled())
        for replica in replicas:
            self.usage.watch_replica(objective, replica)
        # Threads inherit whether autocast is on, but not its dtype.
        autocast = partial(
            torch.autocast,
            "cuda",
            torch.get_autocast_dtype("cuda"),
            enabled=torch.is_autocast_enabled("cuda"),
        )

        def run_on(gpu: int) -> Output:
            own = micro_batches[gpu]
            input, target = move_data_to_device((own.input, own.target), f"cuda:{gpu}")
            seed_replica(*seeds[gpu])
            with autocast():
                _, terms, prediction = call(replicas[gpu], replace(own, input=input, target=target))
            prediction = None if torch.is_grad_enabled() else prediction
            return Output(own, *_to_first_gpu((terms, prediction)))

        threads: Any = [run_on] * len(gpus)
        return nn.parallel.parallel_apply(threads, [(gpu,) for gpu in gpus], devices=gpus)


def _to_first_gpu(value: Any) -> Any:
    return move_data_to_device(value, "cuda:0")
