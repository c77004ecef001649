"""Validates, logs, saves and stops, between two steps.

`last.ckpt` is written last, so the resumed run repeats whatever a kill cut short before it. A stop
cannot wait for a slow validation, so the step before such a validation is always saved.
"""

import math
import time
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..loading.loader import Batch
from ..module import Experiment
from ..records.report import Report
from ..records.rows import logged_by_callbacks, training_row
from ..records.run_folder import Position, RunFolder
from ..records.stopwatch import Stopwatch
from ..scoring.monitoring import unknown_monitor
from ..scoring.validation import Validation
from .finite import FiniteCheck
from .schedule import Due
from .stopping import Reason, StopRequests

SLOW_VALIDATION_SECONDS = 5


class Supervisor(Checkpoint):
    """The callback that ends each step.

    It subclasses `Checkpoint` so that it runs after the user's callbacks, and saves their latest
    state.
    """

    def __init__(
        self,
        module: Experiment,
        validation: Validation,
        folder: RunFolder,
        stops: StopRequests,
        time_limit: float | None,
    ) -> None:
        self.module, self.validation, self.folder, self.stops = module, validation, folder, stops
        self.group, self.schedule = module.group, folder.schedule
        self.time_limit = math.inf if time_limit is None else time_limit
        self.finite = FiniteCheck(module.objective, self.group)
        self.report: Report | None = None  # on rank 0
        self.due = Due(validate=False, log=False, save=False)
        self.row: dict[str, float] = {}
        self.finished = False
        self.slow_validation = True  # until one has been timed

    def start_at(self, position: Position, report: Report | None) -> None:
        """Takes over the step and the best score of the run that is being resumed."""
        self.saved_step, self.best, self.report = position.step, position.best, report

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.stopwatch, self.deadline = Stopwatch(), time.monotonic() + self.time_limit

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        self.stopwatch.lap("waiting")

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Batch, batch_idx: int
    ) -> None:
        for terms in self.module.losses.values():
            self.finite.note_loss(trainer.global_step, terms.total("loss"))
        stop = self._vote(trainer)
        self.row = {}
        if self.due.log:
            self.finite.check_losses()
            self.row = training_row(self.module)
        self.stopwatch.lap("working", samples=batch.total)
        if self.due.log:
            self.row |= self.stopwatch.read()
            trainer.callback_metrics.update({k: torch.tensor(v) for k, v in self.row.items()})
            self.row = logged_by_callbacks(self.module) | self.row
        if not self.due.validate:
            self._end_step(trainer, stop)

    def on_validation_batch_start(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        """Abandons a slow validation on a stop request, if the step before it is saved."""
        if self.saved_step == trainer.global_step - 1:
            stop, _finish = self.stops.agree(self.group, False, after=SLOW_VALIDATION_SECONDS)
            if stop:
                raise stop.error(self.saved_step, self.folder.fresh)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        module: LightningModule,
        outputs: Any,
        batch: Batch,
        index: int,
        *_: Any,
    ) -> None:
        if self.report:
            note = f"validating {index + 1}/{trainer.num_val_batches[0]}"
            self.report.bar.update(trainer.global_step, note)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.module.on_validation_model_train()  # so that the weights are saved as they train
        self.slow_validation = self.group.broadcast(self.stopwatch.lap() > SLOW_VALIDATION_SECONDS)
        self.row |= logged_by_callbacks(self.module)
        self.row |= {f"val/{name}": score for name, score in self.validation.scores.items()}
        score = self._monitored_score()
        for phase in self.module.phases:
            if isinstance(phase.scheduler, ReduceLROnPlateau):
                phase.scheduler.step(score)
        score *= 1 if self.module.monitor_mode == "min" else -1
        improved = math.isfinite(score) and (self.best is None or score < self.best)
        self.best = score if improved else self.best
        self._end_step(trainer, self._vote(trainer), improved)

    def on_save_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint.update(best=self.best, samples=self.schedule.samples, finished=self.finished)
        fingerprints = self.folder.identity.fingerprints
        checkpoint.update(monitor_mode=self.module.monitor_mode, fingerprints=fingerprints)

    def _vote(self, trainer: Trainer) -> Reason | None:
        """Votes with the other ranks on stopping, and works out what is due after this step."""
        if time.monotonic() >= self.deadline:
            self.stops.request(Reason.TIME_IS_UP)
        stop, trainer.should_stop = self.stops.agree(self.group, finish=trainer.should_stop)
        self.due = self.schedule.after(trainer.global_step, ends_early=trainer.should_stop)
        return stop

    def _monitored_score(self) -> float:
        monitor = self.module.config.checkpoint.monitor
        scores = self.row | {name.removeprefix("val/"): value for name, value in self.row.items()}
        score = self.group.broadcast(scores.get(monitor))  # a callback's value may differ by rank
        if score is None:
            raise unknown_monitor(monitor, scores)
        return score

    def _end_step(self, trainer: Trainer, stop: Reason | None, improved: bool = False) -> None:
        """Logs the step, saves the checkpoints that are due, and raises if the run must stop."""
        step = trainer.global_step
        self.finished = trainer.should_stop or step == self.schedule.last_step
        before_slow_validation = self.slow_validation and self.schedule.after(step + 1).validate
        save = self.due.save or before_slow_validation or stop is not None
        if save or improved:
            self.finite.check_state(step)
        try:
            if self.report:
                self.report.write(step, self.row, self.due.validate, flush=save or improved)
        finally:  # a logger that fails must not cost the checkpoint
            if improved:
                trainer.save_checkpoint(self.folder.best, weights_only=False)
            if self.finished and self.report:
                self.report.write_summary(step, self.stopwatch.read(whole_run=True))
            if save:
                trainer.save_checkpoint(self.folder.last, weights_only=False)
                self.saved_step = step
        if self.report:
            self.report.show(step, self.row, self.due.validate)
        if stop and not self.finished:
            raise stop.error(step, self.folder.fresh)
        self.stopwatch.lap(None if save or self.due.validate else "working")
