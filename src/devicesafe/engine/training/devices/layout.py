"""Decides which devices and processes a run uses, from the config and the launcher."""

import os
import re
from dataclasses import dataclass

import torch

from ....failures import InputError, warn
from ...config.schema import Config, TrainerConfig
from .gpus import find_obstacles


@dataclass(frozen=True)
class Layout:
    """A run's strategy and devices, with `auto` resolved."""

    strategy: str
    accelerator: str
    devices: int  # per node
    nodes: int

    @property
    def distributed(self) -> bool:
        return self.strategy not in ("single", "dp")

    @property
    def total_devices(self) -> int:
        return self.devices * self.nodes

    @property
    def processes(self) -> int:
        return self.total_devices if self.distributed else 1

    @property
    def rank(self) -> int:
        return int(os.environ.get("RANK", 0)) if self.distributed else 0

    @property
    def device(self) -> torch.device:
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        return torch.device(f"cuda:{local_rank}" if self.accelerator == "cuda" else "cpu")


def launched() -> bool:
    """Whether this process is already one rank of a group."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def plan(settings: TrainerConfig, virtual_nodes: int = 1) -> Layout:
    """Resolves the trainer's settings against the GPUs and the launcher, or says what conflicts."""
    _adopt_srun()
    strategy = settings.strategy
    strategy = str(strategy.get("_target_") if isinstance(strategy, dict) else strategy)
    obstacles = [] if settings.accelerator == "cpu" else find_obstacles()
    gpus, needs_gpu = len(obstacles), strategy == "dp" or settings.accelerator == "cuda"
    if not gpus and needs_gpu:
        asked = "strategy=dp" if strategy == "dp" else "accelerator=cuda"
        raise InputError(
            f"trainer.{asked} needs a GPU, and there is none. Rehearse it with --virtual-gpus 4, "
            "or use trainer.strategy=ddp on the CPU."
        )
    on_one_node = not launched() or _launcher_shape(settings, strategy)[1] == 1
    if gpus and all(obstacles) and on_one_node and not needs_gpu:  # other nodes may have good GPUs
        warn(f"running on the CPU, because {_cannot_use(0, obstacles[0])}")
        gpus, obstacles = 0, []
    if virtual_nodes > 1 and (launched() or strategy in ("single", "dp")):
        raise InputError("--nodes starts its own ranks, so it needs ddp or fsdp, and no launcher.")
    if launched():
        devices, nodes = _launcher_shape(settings, strategy)
    elif virtual_nodes > 1 and settings.num_nodes not in (None, virtual_nodes):
        raise InputError(f"trainer.num_nodes={settings.num_nodes} contradicts --nodes.")
    elif settings.num_nodes not in (None, virtual_nodes):
        raise InputError("trainer.num_nodes above 1 needs torchrun or srun to start the ranks.")
    elif settings.devices == "auto":
        devices, nodes = 1 if strategy == "single" else gpus or 1, virtual_nodes
    else:
        devices, nodes = settings.devices, virtual_nodes
    if strategy == "single" and devices > 1:
        raise InputError(f"trainer.strategy=single contradicts trainer.devices={devices}.")
    if 0 < gpus < devices:
        raise InputError(
            f"the run needs {devices} GPUs on this node, but sees {gpus}. "
            "Use fewer devices, or trainer.accelerator=cpu."
        )
    for gpu, obstacle in enumerate(obstacles[:devices]):
        if obstacle:
            raise InputError(
                f"{_cannot_use(gpu, obstacle)} Or pick other GPUs with CUDA_VISIBLE_DEVICES, or "
                "set trainer.accelerator=cpu."
            )
    if strategy == "auto":
        strategy = "ddp" if devices * nodes > 1 else "single"
    return Layout(strategy, "cuda" if gpus else "cpu", devices, nodes)


def check_batch_size(config: Config, layout: Layout) -> None:
    """Refuses a batch size that does not divide evenly into micro-batches on these devices."""
    devices, accumulate = layout.total_devices, config.trainer.accumulate_grad_batches
    size, micro = config.batch_size, config.micro_batch_size
    if micro is None:
        if extra := size % (devices * accumulate):
            below = size - extra
            nearest = " or ".join(str(n) for n in (below, below + devices * accumulate) if n)
            raise InputError(
                f"batch_size={size} cannot be split over {devices} device(s) and "
                f"{accumulate} accumulation step(s). Use {nearest}."
            )
    elif size % (micro * devices):
        raise InputError(
            f"batch_size={size} must be a multiple of micro_batch_size={micro} times "
            f"{devices} device(s), so that every device has whole micro-batches."
        )
    elif accumulate not in (1, size // (micro * devices)):
        raise InputError(
            f"trainer.accumulate_grad_batches={accumulate} contradicts micro_batch_size={micro}, "
            f"from which {size // (micro * devices)} accumulation step(s) follow. Set it to 1."
        )
    elif config.trainer.sync_batchnorm:
        raise InputError(
            "micro_batch_size gives BatchNorm one micro-batch, and trainer.sync_batchnorm those of "
            "all devices. Set only one of them."
        )


def _cannot_use(gpu: int, obstacle: str | None) -> str:
    return (
        f"torch {torch.__version__} cannot use cuda:{gpu}. {obstacle}. "
        "Install a build for this card and driver, from pytorch.org."
    )


def _launcher_shape(settings: TrainerConfig, strategy: str) -> tuple[int, int]:
    """Returns the launcher's (processes per node, nodes). Refuses settings that contradict them."""
    world = int(os.environ["WORLD_SIZE"])
    devices = int(os.environ.get("LOCAL_WORLD_SIZE", world))
    nodes = int(os.environ.get("GROUP_WORLD_SIZE", world // devices))
    if devices * nodes != world:
        raise InputError(f"{world} processes must be spread evenly over {nodes} nodes.")
    agrees = {
        "devices": settings.devices in ("auto", devices),
        "num_nodes": settings.num_nodes in (None, nodes),
        "strategy": world == 1 or strategy not in ("single", "dp", "ddp_spawn"),
    }
    for key, fits in agrees.items():
        if not fits:
            raise InputError(
                f"trainer.{key}={getattr(settings, key)} contradicts the launcher, which started "
                f"{devices} process(es) on each of {nodes} node(s). Leave the setting out."
            )
    return devices, nodes


def first_host(nodelist: str) -> str:
    """The first line of `scontrol show hostnames`, a command that a container may lack.

    Each bracket stands for its first number, so `r[1-2]n[03,07],x` gives `r1n03`.
    """
    return re.sub(r"\[(\d+)[^]]*]", r"\1", nodelist).partition(",")[0]


def _adopt_srun() -> None:
    """Sets torchrun's variables from srun's. Ignores single-task and interactive srun steps."""
    env = os.environ
    tasks = int(env.get("SLURM_STEP_NUM_TASKS", 1))
    if launched() or tasks == 1 or "SLURM_PTY_PORT" in env:
        return
    nodes = int(env["SLURM_STEP_NUM_NODES"])
    first_node = first_host(env["SLURM_STEP_NODELIST"])
    env.update(RANK=env["SLURM_PROCID"], LOCAL_RANK=env["SLURM_LOCALID"], WORLD_SIZE=str(tasks))
    env.update(GROUP_RANK=env["SLURM_NODEID"], GROUP_WORLD_SIZE=str(nodes))
    env.update(LOCAL_WORLD_SIZE=str(tasks // nodes))
    env.setdefault("MASTER_ADDR", first_node if nodes > 1 else "127.0.0.1")
    env.setdefault("MASTER_PORT", str(15000 + int(env["SLURM_JOB_ID"]) % 10000))
