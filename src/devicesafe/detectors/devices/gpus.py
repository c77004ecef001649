"""Checks that each rank uses only its own GPU."""

from collections import defaultdict
from typing import NamedTuple

from ...places import Place, user_line
from ...simulator.accounts import Peak
from ...simulator.collectives.nccl import node
from ...simulator.events import CollectiveStarts, GpuUsed
from ...simulator.simulation import CPU, is_known, simulations
from ...watching.link import link
from ...watching.report import warning
from ...watching.run import Judge, Process, Run, RunEnded
from .strays import OWN_GPU

Gpu = tuple[str, int]  # a node, and an index there


class RankUsesGpu(NamedTuple):
    """The process uses this GPU for the first time."""

    gpu: Gpu
    place: Place


class FirstCollective(NamedTuple):
    """The GPU of a rank's first collective, which is taken to be that rank's own."""

    gpu: Gpu


class GpuProbe:
    def __init__(self) -> None:
        self.has_communicated = False

    def on_gpu(self, event: GpuUsed) -> None:
        link.accounts.append((event.gpu, event.account))
        link.send(RankUsesGpu((node(), event.gpu), user_line()))

    def on_collective(self, event: CollectiveStarts) -> None:
        names_a_gpu = is_known(event.device) and "barrier" not in event.call.name
        if not self.has_communicated and names_a_gpu and event.device != CPU:
            self.has_communicated = True
            link.send(FirstCollective((node(), simulations[-1].visible()[event.device])))


class GpuJudge(Judge):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.uses: dict[Process, dict[Gpu, Place]] = defaultdict(dict)
        self.own: dict[Process, Gpu] = {}

    def on_use(self, event: RankUsesGpu, sender: Process) -> None:
        self.uses[sender].setdefault(event.gpu, event.place)

    def on_communication(self, event: FirstCollective, sender: Process) -> None:
        self.own[sender] = event.gpu

    def on_end(self, event: RunEnded, sender: None) -> None:
        if self.run.fatal_finding and self.run.fatal_finding.kind in ("shared_gpu", "device_mix"):
            return  # it has the same cause
        for process, uses in self.uses.items():
            for other in process.world.members.values():
                gpu = self._own(other)
                if other is process or gpu is None or gpu not in uses:
                    continue
                if gpu != self._own(process):
                    message = (
                        f"Rank {process.rank} takes memory on GPU {gpu[1]} here, which is rank "
                        f"{other.rank}'s. The CUDA context alone takes several hundred MB there."
                    )
                    fix = f"{OWN_GPU} Give torch.load a map_location."
                    self.run.add(warning("foreign_gpu", uses[gpu], message, fix))
                elif other.rank < process.rank:
                    message = f"Ranks {other.rank} and {process.rank} both work on GPU {gpu[1]}."
                    self.run.add(warning("shared_gpu", uses[gpu], message, OWN_GPU))

    def _own(self, process: Process) -> Gpu | None:
        """A rank's own GPU: that of its first collective, or else the one it filled the most."""
        used = self.uses.get(process, {})
        fullest = max(
            used, key=lambda gpu: process.status.peaks.get(gpu[1], Peak()).total(), default=None
        )
        return self.own.get(process, fullest)
