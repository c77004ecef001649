"""Every key of a config, with its default. A block is a `_target_` and its arguments."""

from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING

Block = dict[str, Any]
PRECISIONS = ("32-true", "16-mixed", "bf16-mixed", "64-true", "bf16-true", "32", "64")


def _at_least(minimum: int, default: int | None) -> Any:
    return field(default=default, metadata={"minimum": minimum})


def _one_of(*choices: str) -> Any:
    return field(default=choices[0], metadata={"choices": choices})


@dataclass
class DataConfig:
    train: Block = MISSING
    val: Block = MISSING


@dataclass
class TrainerConfig:
    max_steps: int = _at_least(1, default=1000)
    strategy: Any = "auto"  # single, dp, ddp, ddp_spawn, fsdp, a name from Lightning, or a block
    accelerator: str = _one_of("auto", "cpu", "cuda")
    devices: Any = "auto"  # per node
    num_nodes: int | None = _at_least(1, default=None)  # taken from the launcher
    accumulate_grad_batches: int = _at_least(1, default=1)
    precision: str = _one_of(*PRECISIONS)
    gradient_clip_val: float | None = _at_least(0, default=None)  # of the whole gradient's norm
    compile: bool = False
    deterministic: bool = False  # CUDA needs this to resume bit for bit
    val_check_interval: int = _at_least(1, default=100)  # in optimizer steps
    log_every_n_steps: int = _at_least(1, default=10)
    timeout: int = _at_least(1, default=600)  # seconds that a rank waits for the others
    shard: list[str] = field(default_factory=list)  # layer classes that fsdp gathers one by one
    callbacks: Any = None  # blocks, by name or in a list
    loggers: Any = None


@dataclass
class CheckpointConfig:
    every_n_steps: int = _at_least(1, default=100)
    monitor: str = "loss"  # the validation score that picks best.ckpt
    mode: str = _one_of("auto", "min", "max")  # auto asks the metric for `higher_is_better`


@dataclass
class Config:
    seed: int = _at_least(0, default=0)
    run_dir: str = MISSING  # runs/<the config file's name>
    init_from: str | None = None  # a checkpoint whose weights a new run starts with
    batch_size: int = _at_least(1, default=8)  # per optimizer step, over all devices
    val_batch_size: int | None = _at_least(1, default=None)  # per process
    drop_last: bool = False  # leave out each epoch's short batch, as BatchNorm may need
    workers: int = _at_least(0, default=0)  # per process
    data: DataConfig = field(default_factory=DataConfig)
    model: Block = MISSING
    loss: Block = MISSING
    optimizer: Block = MISSING
    scheduler: Block | None = None
    metrics: Block | None = None  # blocks by name, or one block
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
