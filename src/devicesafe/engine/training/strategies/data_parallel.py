"""DataParallel, which Lightning no longer has: one process, and a thread for each GPU."""

import threading
from functools import partial
from typing import Any

import torch
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities import move_data_to_device
from torch import nn

from ....failures import Failure
from ..devices.group import Group
from ..loading.batches import MicroBatch
from ..step.buffers import take_state
from ..step.calling import Output
from ..step.objective import Objective
from .lockstep import ReplicaLockstep
from .parallelism import Call, Parallelism
from .usage import ParameterUsage


class DataParallelStrategy(SingleDeviceStrategy):
    """Lightning sees a single device."""

    def __init__(self) -> None:
        super().__init__("cuda:0")


class Replicas(Parallelism):
    """Runs a replica of the objective on each GPU.

    It uses `replicate` and `parallel_apply`, as `nn.DataParallel` does. It needs no scatter: each
    replica's micro-batch is collated separately, so lists and strings work as inputs.
    """

    lockstep: ReplicaLockstep

    def __init__(self, objective: Objective, group: Group) -> None:
        super().__init__(objective, group)
        self.usage, self.lockstep = ParameterUsage(), ReplicaLockstep()

    def run(self, call: Call, micro_batches: list[MicroBatch], training: bool) -> list[Output]:
        """Returns the outputs on the first GPU.

        Threads share the CPU's generators. So in validation, the replicas take turns.
        """
        objective = self.objective
        gpus = list(range(len(micro_batches)))
        replicas: list[Objective] = [objective]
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
            with autocast():
                _, terms, prediction = call(replicas[gpu], own.holding(input, target))
            if self.lockstep.normalises:
                self.lockstep.end_forward()
            prediction = None if torch.is_grad_enabled() else prediction
            return Output(own, *move_data_to_device((terms, prediction), "cuda:0"))

        def run_in_thread(gpu: int) -> Output | Failure | None:
            try:
                return run_on(gpu)
            except threading.BrokenBarrierError:
                return None  # another replica has failed, and says why
            except BaseException as error:
                self.lockstep.barrier.abort()
                if isinstance(error, Failure):
                    return error  # parallel_apply would put a traceback into its message
                raise

        outputs: list[Any] = []
        with self.lockstep.forward_pass(len(gpus)):
            for together in [gpus] if training else [[gpu] for gpu in gpus]:
                threads: Any = [partial(run_in_thread, gpu) for gpu in together]
                outputs += nn.parallel.parallel_apply(
                    threads, [()] * len(threads), devices=together
                )
        for output in outputs:
            if isinstance(output, Failure):
                raise output
        if len(gpus) > 1:
            take_state(objective, replicas[0])
        return outputs

    def finish_gradients(self) -> None:
        self.usage.drop_unused_gradients(list(self.objective.parameters()), self.group)
