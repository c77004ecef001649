"""What a LightningModule gets as `self.trainer`: a Trainer with one device, and with epochs.

So a module that scales its rate or its schedule by the device count trains alike on any number.
"""

import copy
from typing import Any

from lightning.pytorch.loggers.logger import DummyLogger

from ....failures import InputError
from ...config import Config
from ..loading.schedule import UNKNOWN_LENGTH, Schedule


class NotAvailable(InputError, AttributeError):
    """It is an AttributeError too, so that `hasattr` works."""


class _Partial:
    """Names any attribute that it lacks."""

    path = "self.trainer"

    def __getattr__(self, name: str) -> Any:
        if isinstance(getattr(type(self), name, None), property):
            return getattr(type(self), name).fget(self)  # to show its own error
        raise NotAvailable(f"the module uses {self.path}.{name}, which the engine does not offer.")


class _OneDevice(_Partial):
    """Stands in for the strategy. State is merged before a hook runs, so nothing is left to do."""

    path, world_size = "self.trainer.strategy", 1

    def __init__(self) -> None:
        self._lightning_optimizers: list[Any] = []

    def all_gather(self, value: Any, *_: Any, **__: Any) -> Any:
        return value

    reduce = broadcast = all_gather

    def barrier(self, *_: Any) -> None:
        pass


class TrainerView(_Partial):
    world_size = num_devices = num_nodes = accumulate_grad_batches = 1
    fast_dev_run = barebones = False
    progress_bar_callback = None

    def __init__(self, config: Config) -> None:
        self.config, self.strategy = config, _OneDevice()
        self.schedule: Schedule | None = None
        self.owner: Any = None  # of the loaders: the data module, or the module itself
        self.datamodule: Any = None
        self.model: Any = None
        self.stage = "train"
        self.current_epoch = self.global_step = self.batch_idx = 0
        self.global_rank = self.local_rank = self.node_rank = 0
        self.is_last_batch = self.should_stop = self.sanity_checking = False
        self.loggers: list[Any] = [DummyLogger()]
        self.lr_scheduler_configs: list[Any] = []
        self.callback_metrics: dict[str, Any] = {}
        self.logged_metrics = self.progress_bar_metrics = self.callback_metrics
        self.lengths_read: dict[str, int] = {}  # which an extended run could not keep
        self.precision = config.trainer.precision
        self.gradient_clip_val = config.trainer.gradient_clip_val

    def __deepcopy__(self, memo: dict) -> "TrainerView":
        """A copy of the module shares the data, and has neither optimizers nor loggers."""
        twin = copy.copy(self)
        vars(twin).update(vars(TrainerView(self.config)))
        twin.schedule, twin.owner, twin.datamodule = self.schedule, self.owner, self.datamodule
        twin.model = copy.deepcopy(self.model, memo)
        return twin

    training = property(lambda self: self.stage == "train")
    validating = property(lambda self: self.stage == "val" and not self.sanity_checking)
    testing = property(lambda self: self.stage == "test")
    evaluating = property(lambda self: self.validating or self.testing)
    predicting = property(lambda self: False)
    is_global_zero = property(lambda self: self.global_rank == 0)
    lightning_module = property(lambda self: self.model)
    logger = property(lambda self: self.loggers[0])
    optimizers = property(lambda self: self.strategy._lightning_optimizers)
    log_dir = default_root_dir = property(lambda self: self.config.run_dir)
    log_every_n_steps = property(lambda self: self.config.trainer.log_every_n_steps)
    train_dataloader = property(lambda self: self.owner and self.owner.train_dataloader())

    @property
    def max_epochs(self) -> int:
        return self._length("max_epochs", self.config.trainer.max_epochs or -1)

    @property
    def max_steps(self) -> int:
        return self._length("max_steps", self.config.trainer.max_steps or -1)

    @property
    def estimated_stepping_batches(self) -> int:
        if self.schedule is None or self.schedule.is_open_ended:
            raise InputError(
                "self.trainer.estimated_stepping_batches is not known yet. For a stream without "
                "a length, set trainer.max_steps."
            )
        return self._length("estimated_stepping_batches", self.schedule.last_step)

    @property
    def num_training_batches(self) -> float:
        if self.schedule is None or self.schedule.samples == UNKNOWN_LENGTH:
            return float("inf")
        return self.schedule.epoch_steps

    def _length(self, name: str, value: int) -> int:
        self.lengths_read[name] = value
        return value
