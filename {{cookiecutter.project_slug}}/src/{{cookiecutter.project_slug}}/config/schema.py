"""Every key of a config, with its default. A block is a `_target_` and its arguments."""

from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING

Block = dict[str, Any]
PRECISIONS = ("32-true", "16-mixed", "bf16-mixed", "64-true", "bf16-true", "32", "64")

# Changing a key makes another experiment, unless its field is marked MAY_CHANGE or HARDWARE.
MAY_CHANGE = {"may_change": True}  # a run can continue with another value
TRAINING_ONLY = {"training_only": True}  # `evaluate` and `predict` do not reuse the saved value
TEXT = {"text": True}  # taken as typed, so that a folder may be called 1.10 or no
HARDWARE = MAY_CHANGE | TRAINING_ONLY


def at_least(minimum: int) -> dict[str, Any]:
    return {"minimum": minimum}


def one_of(*choices: str) -> dict[str, Any]:
    return {"choices": choices}


@dataclass
class DataConfig:
    train: Block = MISSING
    val: Block = MISSING
    # for `evaluate --split test`. Without a _target_, it is `val` with these arguments
    test: Block | None = field(default=None, metadata=MAY_CHANGE)
    collate: Block | None = None  # builds a callable: a list of samples -> (input, target)


@dataclass
class TrainerConfig:
    max_steps: int | None = field(default=1000, metadata=at_least(1) | MAY_CHANGE)
    # single, dp, ddp, ddp_spawn, fsdp, a name from Lightning, or a block
    strategy: Any = field(default="auto", metadata=HARDWARE)
    accelerator: str = field(default="auto", metadata=one_of("auto", "cpu", "cuda") | HARDWARE)
    devices: Any = field(default="auto", metadata=HARDWARE)  # per node
    num_nodes: int | None = field(default=None, metadata=at_least(1) | HARDWARE)
    accumulate_grad_batches: int = field(default=1, metadata=at_least(1) | MAY_CHANGE)
    precision: str = field(default="32-true", metadata=one_of(*PRECISIONS))
    # of the whole gradient's norm
    gradient_clip_val: float | None = field(default=None, metadata=at_least(0))
    compile: bool = field(default=False, metadata=HARDWARE)
    # true, as CUDA needs to resume bit for bit; or warn, to allow ops without such a kernel
    deterministic: Any = field(default=False, metadata=MAY_CHANGE)
    # in optimizer steps
    val_check_interval: int = field(default=100, metadata=at_least(1) | MAY_CHANGE)
    log_every_n_steps: int = field(default=10, metadata=at_least(1) | MAY_CHANGE)
    # seconds that a rank waits for the others
    timeout: int = field(default=600, metadata=at_least(1) | MAY_CHANGE)
    # layer classes that fsdp gathers one by one
    shard: list[str] = field(default_factory=list, metadata=MAY_CHANGE)
    callbacks: Any = field(default=None, metadata=MAY_CHANGE)  # blocks, by name or in a list
    loggers: Any = field(default=None, metadata=MAY_CHANGE)
    max_epochs: int | None = field(default=None, metadata=at_least(1) | MAY_CHANGE)
    sync_batchnorm: bool = False
    # whether a GPU may round float32 to TF32. PyTorch's default: in cuDNN, but not in matmul
    tf32: bool | None = None
    # validate on only this many batches, spread over the validation set
    limit_val_batches: int | None = field(default=None, metadata=at_least(1) | TRAINING_ONLY)
    # train and validate on this many training batches, which never change
    overfit_batches: int | None = field(default=None, metadata=at_least(1) | TRAINING_ONLY)
    # write a profile of this many steps into the run folder
    profile_steps: int | None = field(default=None, metadata=at_least(1))
    # validation batches to load before the first step: -1 is all, and 0 skips the metrics' test too
    num_sanity_val_steps: int = field(default=-1, metadata=at_least(-1) | MAY_CHANGE)


@dataclass
class CheckpointConfig:
    every_n_steps: int = field(default=100, metadata=at_least(1) | MAY_CHANGE)
    monitor: str = "loss"  # the validation score that picks best.ckpt
    # auto asks for `higher_is_better`
    mode: str = field(default="auto", metadata=one_of("auto", "min", "max"))


@dataclass
class CheckConfig:
    # gpu, data_parallel, ddp, dtype or split
    skip: list[str] = field(default_factory=list, metadata=MAY_CHANGE)
    # seconds for each of the checker's runs
    timeout: float = field(default=60.0, metadata=MAY_CHANGE)


@dataclass
class Config:
    seed: int = field(default=0, metadata=at_least(0))
    # by default runs/<the config file's name>, or a sibling if that holds another experiment
    run_dir: str = field(default=MISSING, metadata=MAY_CHANGE | TEXT)
    # a checkpoint whose weights a new run starts with
    init_from: str | None = field(default=None, metadata=TEXT)
    batch_size: int = field(default=8, metadata=at_least(1))  # per optimizer step, over all devices
    # per process
    val_batch_size: int | None = field(default=None, metadata=at_least(1) | MAY_CHANGE)
    drop_last: bool = False  # leave out each epoch's short batch, as BatchNorm may need
    workers: int = field(default=0, metadata=at_least(0) | MAY_CHANGE)  # per process
    data: DataConfig = field(default_factory=DataConfig)
    model: Block = MISSING
    loss: Block | None = MISSING  # null if the model returns its own loss
    optimizer: Block | None = MISSING  # null if `optimizers` has one for every phase
    scheduler: Block | None = None
    metrics: Block | None = None  # blocks by name, or one block
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    # samples per forward pass
    micro_batch_size: int | None = field(default=None, metadata=at_least(1))
    objective: Block | None = None  # a subclass of Objective, given the model and loss first
    optimizers: Block | None = None  # blocks by phase; the other phases use `optimizer`
    param_groups: Block | None = None  # optimizer settings by a pattern of parameter names
    check: CheckConfig = field(default_factory=CheckConfig)
    init_strict: bool = True  # false loads those weights of init_from that fit, and lists the rest

    def __post_init__(self) -> None:
        """These are no keys. `load_config` sets them, so that a run can go to a sibling folder."""
        self.default_run_dir: str | None = None
        self.unresolved: dict[str, Any] = {}  # with `${run_dir}` still in it

    @property
    def has_default_run_dir(self) -> bool:
        return self.run_dir == self.default_run_dir
