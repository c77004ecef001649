"""Every config key, with its default and description. A block is a `_target_` and its arguments.

config.schema.json and docs/config-keys.md are made from this file by the `schema` command.
"""

# ruff: noqa: RUF009 (`key` returns a dataclass field, so it is a safe default)

from dataclasses import InitVar, dataclass, field
from typing import Any

from omegaconf import MISSING

from ..package import Package

Block = dict[str, Any]
# `asdict` and OmegaConf leave such a field out, but `dataclasses.replace` hands it on to the copy.
NotAKey: Any = InitVar[Any]
RULES_VERSION = 2  # goes up when a changed default would alter the result of a stored run
PRECISIONS = ("32-true", "16-mixed", "bf16-mixed", "64-true", "bf16-true", "32", "64")


def key(default: Any, description: str, **rules: Any) -> Any:
    """A dataclass field for one key. These rules may be given:

    minimum, choices    the values that are allowed
    may_change          a run can continue with another value; otherwise it is another experiment
    training_only       `evaluate` and `predict` do not reuse the checkpoint's value
    text                the value is taken as typed, so that a folder may be called 1.10 or no
    computed_default    says what is used when the key is not set
    """
    metadata = {"description": description, **rules}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass
class DataConfig:
    train: Block = key(MISSING, "Block for the training set: a map-style dataset, or a stream.")
    val: Block = key(MISSING, "Block for the validation set: a map-style dataset, or a stream.")
    test: Block | None = key(
        None,
        "Block for the dataset of `evaluate --split test`. Without a `_target_`, it is `data.val` "
        "with these arguments replaced.",
        may_change=True,
    )
    collate: Block | None = key(
        None,
        "Block for a callable that turns a list of samples into `(input, target)`. Without it, "
        "samples must be `(input, target)` pairs, and are stacked.",
    )
    val_share: float | None = key(
        None,
        "The share of the files in `data.train.root` to hold out for validation, such as 0.1. "
        "`data.val` then reads that folder too.",
        computed_default="`0.1` if only `data.val` still reads the shipped samples",
    )
    folds: int | None = key(
        None,
        "Cuts `data.train` into this many folds, in place of `val_share`. `data.val` may then be "
        "left out.",
        minimum=2,
    )
    fold: int | None = key(
        None, "The fold to validate on.", computed_default="`0` with `folds`", minimum=0
    )
    other_val: Block | None = key(
        None,
        "Blocks for further validation sets, by name. One without a `_target_` is `data.val` with "
        "these arguments replaced.",
    )
    weights: Block | None = key(
        None,
        "Block for a function that is given the training set, and returns a sampling weight for "
        "each sample.",
    )
    module: Block | None = key(
        None,
        "Block for a LightningDataModule, in place of the datasets. Write it as "
        "`data: {_target_: ...}`.",
    )
    max_pixels: int | None = key(
        None,
        "The largest image that is read. A larger one is refused before it is decoded.",
        computed_default="`64000000`",
        minimum=1,
        may_change=True,
    )
    inferred: Block | None = key(
        None,
        "What `train` has found out about the training set, such as its bit depth. It is stored "
        "with the run, for validation, `evaluate` and `predict`. Do not set it.",
        may_change=True,
    )

    @property
    def holds_out(self) -> bool:
        """Whether validation gets a part of the training set."""
        return bool(self.val_share or self.folds)


@dataclass
class TrainerConfig:
    max_steps: int | None = key(1000, "Optimizer steps to train for.", minimum=1, may_change=True)
    strategy: Any = key(
        "auto",
        "How to use several devices: `auto`, `single`, `dp`, `ddp`, `ddp_spawn`, `fsdp`, or the "
        "name or block of a Lightning strategy.",
        may_change=True,
        training_only=True,
    )
    accelerator: str = key(
        "auto",
        "The kind of device. `auto` uses GPUs if there are any.",
        choices=("auto", "cpu", "cuda"),
        may_change=True,
        training_only=True,
    )
    devices: Any = key(
        "auto",
        "Devices per node. `auto` is the launcher's count, or else every GPU, or else one CPU "
        "process. To pick certain GPUs, set `CUDA_VISIBLE_DEVICES`.",
        may_change=True,
        training_only=True,
    )
    num_nodes: int | None = key(
        None,
        "The number of machines. If set, it must agree with the launcher.",
        computed_default="the launcher's",
        minimum=1,
        may_change=True,
        training_only=True,
    )
    accumulate_grad_batches: int = key(
        1,
        "Splits each device's share of a batch into this many passes, to save memory. Unlike in "
        "Lightning, the batch size of a step stays the same.",
        minimum=1,
        may_change=True,
    )
    precision: str = key("32-true", "Floating-point precision.", choices=PRECISIONS)
    gradient_clip_val: float | None = key(
        None, "Clips the norm of the whole gradient to this value.", minimum=0
    )
    compile: bool = key(
        False, "Runs the objective through `torch.compile`.", may_change=True, training_only=True
    )
    deterministic: Any = key(
        False,
        "`true` allows only deterministic CUDA kernels, which a GPU needs to resume bit for bit. "
        "`warn` also runs ops that have no such kernel, with a warning.",
        may_change=True,
    )
    val_check_interval: int | None = key(
        100,
        "Optimizer steps between validations. The last step always validates. With "
        "`check_val_every_n_epoch`, it applies only if you set it.",
        minimum=1,
        may_change=True,
    )
    check_val_every_n_epoch: int | None = key(
        None,
        "Epochs between validations.",
        computed_default="`1` for a LightningModule",
        minimum=1,
        may_change=True,
    )
    log_every_n_steps: int = key(
        10, "Optimizer steps between rows of the logs.", minimum=1, may_change=True
    )
    timeout: int = key(600, "Seconds that a rank waits for the others.", minimum=1, may_change=True)
    shard: list[str] = key(
        [],
        "For `fsdp`: names of the layer classes to gather one at a time, such as `[Block]`.",
        may_change=True,
    )
    callbacks: Any = key(
        None, "Blocks for Lightning callbacks, by name or in a list.", may_change=True
    )
    loggers: Any = key(None, "Blocks for Lightning loggers, by name or in a list.", may_change=True)
    max_epochs: int | None = key(
        None,
        "Passes over the training set. It replaces a default or inherited `max_steps`. If one file "
        "or the command line gives both, the run ends at whichever comes first.",
        minimum=1,
        may_change=True,
    )
    sync_batchnorm: bool | None = key(
        None,
        "Whether BatchNorm normalises over all devices. `false` is faster, and makes the result "
        "depend on their number.",
        computed_default="`true`, unless `micro_batch_size` is set",
    )
    tf32: bool | None = key(
        None,
        "Whether a GPU may round float32 to TF32. `false` keeps full float32. `true` allows it in "
        "matrix products too, which is faster.",
        computed_default="only in convolutions and RNNs, as in PyTorch",
    )
    limit_val_batches: int | None = key(
        None,
        "Validates on only this many batches, spread over the validation set.",
        minimum=1,
        training_only=True,
    )
    overfit_batches: int | None = key(
        None,
        "Trains and validates on this many fixed batches of the training set.",
        minimum=1,
        training_only=True,
    )
    profile_steps: int | None = key(
        None, "Writes a profile of this many steps into the run folder.", minimum=1
    )
    num_sanity_val_steps: int = key(
        -1,
        "Validation batches to load before the first step, to find damaged files early. -1 loads "
        "all. 0 also skips the trial of the metrics.",
        minimum=-1,
        may_change=True,
    )


@dataclass
class CheckpointConfig:
    every_n_steps: int = key(
        100, "Optimizer steps between saves of `last.ckpt`.", minimum=1, may_change=True
    )
    monitor: str = key(
        "loss",
        "The validation score that picks `best.ckpt`: `loss`, a metric, `val/NAME` for a term of "
        "the loss, or a name that a callback logs. A metric with several values gives `NAME_0`, "
        "`NAME_1` and so on.",
    )
    mode: str = key(
        "auto",
        "Whether the best score is the lowest or the highest. `auto` is `min` for a loss, and "
        "follows a metric's `higher_is_better`. Any other score needs this key.",
        choices=("auto", "min", "max"),
    )
    frozen_weights: bool = key(
        True,
        "`false` leaves out the weights that never train, and keeps their hash. Loading builds "
        "them again.",
        may_change=True,
    )


@dataclass
class CheckConfig:
    skip: list[str] = key(
        [],
        "Checks to leave out: any of `gpu`, `data_parallel`, `ddp`, `dtype` and `split`. The last "
        "also turns off `train`'s trial runs, so a run cannot continue with it added or removed.",
        may_change=True,
    )
    timeout: float = key(60.0, "Seconds allowed for each of the checker's runs.", may_change=True)


@dataclass
class Config:
    seed: int = key(
        0, "Seeds the initial weights, the data order, augmentation and dropout.", minimum=0
    )
    run_dir: str = key(
        MISSING,
        "The folder for checkpoints and logs. If it is not set and the default folder holds "
        "another experiment, the run goes to a sibling folder.",
        computed_default="`runs/` and the config file's name",
        may_change=True,
        text=True,
    )
    init_from: str | None = key(
        None, "A checkpoint whose network weights a new run starts from.", text=True
    )
    batch_size: int = key(
        8, "Samples per optimizer step, over all devices and accumulation steps.", minimum=1
    )
    val_batch_size: int | None = key(
        None,
        "Validation samples per forward pass. 1 allows images of mixed sizes.",
        computed_default="`micro_batch_size`, or at most 8",
        minimum=1,
        may_change=True,
    )
    drop_last: bool = key(False, "Leaves out each epoch's short last batch, as BatchNorm may need.")
    workers: int = key(
        0, "Data loading processes for each training process.", minimum=0, may_change=True
    )
    data: DataConfig = field(default_factory=DataConfig)
    model: Block = key(MISSING, "Block for the network: an `nn.Module`, or a LightningModule.")
    loss: Block | None = key(
        MISSING,
        "Block for the loss, called as `loss(model(input), target)`. Set `null` if the model "
        "returns its own loss. A config with an `objective` or a LightningModule may leave it out.",
    )
    optimizer: Block | None = key(
        MISSING,
        "Block for the optimizer, which is given the parameters to train. Set `null` if "
        "`optimizers` has one for every phase. A LightningModule may bring its own.",
    )
    scheduler: Block | None = key(
        None, "Block for the learning rate scheduler, which is given the optimizer."
    )
    metrics: Block | None = key(
        None,
        "Blocks for validation metrics, by name. A single block is named after its class, in lower "
        "case. A run can continue with a metric added or removed.",
    )
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    micro_batch_size: int | None = key(
        None,
        "Samples per forward pass. The split of a batch, and so the draws of dropout, are then the "
        "same on any devices, and the number of accumulation steps follows from them.",
        minimum=1,
    )
    objective: Block | None = key(
        None,
        "Block for a subclass of `Objective`, which is given the model and the loss first.",
        computed_default="the class in `objective.py`",
    )
    optimizers: Block | None = key(
        None, "Blocks for optimizers, by phase. A phase that has none here uses `optimizer`."
    )
    param_groups: Block | None = key(
        None, "Optimizer settings, such as `lr`, for the parameters whose names match a pattern."
    )
    check: CheckConfig = field(default_factory=CheckConfig)
    init_strict: bool = key(
        True, "`false` loads only those weights of `init_from` that fit, and lists the others."
    )
    train_loss_layers: bool | None = key(
        None,
        "Whether layers inside the loss are trained. `false` freezes them, as a perceptual loss "
        "needs. A loss with layers that are not frozen needs one or the other.",
    )
    rules_version: int = key(
        RULES_VERSION,
        "Which release's defaults apply. A stored run keeps the number that it began with, so "
        "there is no need to set it.",
        minimum=1,
    )
    references: NotAKey = None  # for each text from the environment, what is stored in its place

    def __post_init__(self, references: dict[str, Any] | None = None) -> None:  # noqa: RUF033
        """Not keys: `load_config` sets these."""
        self.package: Package  # whose objective is the default, and whose code is the owner's
        self.default_run_dir: str | None = None  # if set, the run can move to a sibling folder
        self.unresolved: dict[str, Any] = {}  # with `${run_dir}` still in it
        self.references = dict(references or {})

    @property
    def has_first_rules(self) -> bool:
        """Whether this is a run that began before the defaults in CHANGELOG.md changed."""
        return self.rules_version == 1

    def leaves_unset(self, key: str) -> bool:
        """Whether a dotted key has its default, and no file or override has named it."""
        section, _, name = key.rpartition(".")
        owner = getattr(self, section) if section else self
        named = self.unresolved.get(section, {}) if section else self.unresolved
        return name not in named and getattr(owner, name) == getattr(type(owner), name)

    @property
    def has_default_run_dir(self) -> bool:
        return self.run_dir == self.default_run_dir
