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

from ...config.saved import to_stored
from ..loading.loader import Batch
from ..loading.schedule import Due
from ..records.checkpoints import read_checkpoint, write_checkpoint
from ..records.run_folder import Position, RunFolder
from ..reporting.logs import describe, strict_json
from ..reporting.report import Report
from ..reporting.rows import logged_by_callbacks, training_row
from ..reporting.stopwatch import Stopwatch
from ..scoring.validation import Validation
from ..trainer.module import Experiment
from ..trainer.monitoring import unknown_monitor
from .finite import FiniteCheck
from .revalidating import (
    abandon_validation,
    load_weights_in_place,
    rebase_early_stopping,
    run_validation,
)
from .stopping import Reason, StopRequests, command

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
        self.sign = 1 if module.monitor_mode == "min" else -1
        self.finite = FiniteCheck(module.objective, self.group)
        self.report: Report | None = None  # on rank 0
        self.due = Due(validate=False, log=False, save=False)
        self.row: dict[str, float] = {}
        self.finished = False
        self.unvalidated: dict[str, Any] | None = None
        self.slow_validation = True  # until one has been timed

    def start_at(self, position: Position, report: Report | None) -> None:
        """Takes over the step and the best score of the run that is being resumed."""
        self.saved_step, self.best, self.report = position.step, position.best, report
        self.position, self.best_validation = position, position.best_validation

    def save_after_failure(self) -> str:
        """Saves the last completed step when a batch cannot be loaded. Returns the remedy."""
        trainer, step = self.module.trainer, self.module.trainer.global_step
        if step and not trainer.sanity_checking:  # which runs on the weights of best.ckpt
            if trainer.validating:
                callbacks = trainer.callbacks  # type: ignore[attr-defined]
                others = [each for each in callbacks if each not in (self, self.validation)]
                self.unvalidated = {"row": dict(self.row), "ends_early": trainer.should_stop}
                abandon_validation(trainer, others)
            self.finite.check_state(step)
            try:
                if self.report:
                    self.report.write(step, {}, validated=False, flush=True)
            finally:
                trainer.save_checkpoint(self.folder.last, weights_only=False)
        remedy = (
            f"Stopped and saved at step {step}. Repair or delete what is damaged, and run "
            f"{command(self.folder.fresh)} to continue."
        )
        return remedy if step else ""

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.stopwatch, self.deadline = Stopwatch(), time.monotonic() + self.time_limit

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Catches up before a resumed run's first step."""
        if self.position.best_is_stale:
            load_weights_in_place(trainer, self.folder.best, to_train=False)
            run_validation(trainer, as_sanity_check=True)
            load_weights_in_place(trainer, self.folder.last, to_train=True)
        if left := self.position.unvalidated:
            self.row, trainer.should_stop = left["row"], left["ends_early"]
            trainer.callback_metrics.update({k: torch.tensor(v) for k, v in self.row.items()})
            run_validation(trainer)
            trainer.should_stop = self.finished
        self.stopwatch.lap()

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
        if self.saved_step >= trainer.global_step - 1:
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
            note = f"validating {index + 1}/{trainer.fit_loop.epoch_loop.val_loop.max_batches[0]}"
            self.report.bar.update(trainer.global_step, note)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.module.on_validation_model_train()  # so that the weights are saved as they train
        self.slow_validation = self.group.broadcast(self.stopwatch.lap() > SLOW_VALIDATION_SECONDS)
        self.row |= logged_by_callbacks(self.module)
        self.row |= {f"val/{name}": score for name, score in self.validation.scores.items()}
        score = self._monitored_score()
        if trainer.sanity_checking:
            self._replace_best_score(trainer, score)
            return
        for scheduler in self._plateau_schedulers():
            scheduler.step(score)
        score *= self.sign
        if improved := math.isfinite(score) and (self.best is None or score < self.best):
            self._note_best(score, trainer.global_step)
        stop = self._vote(trainer)
        self.due = self.due._replace(validate=True)  # even if its interval has changed since
        self._end_step(trainer, stop, improved)

    def on_save_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        metrics = self.validation.metrics.items()
        directions = {name: getattr(metric, "higher_is_better", None) for name, metric in metrics}
        checkpoint.update(self.folder.stored, first_samples=self.schedule.samples)
        checkpoint.update(best=self.best, best_validation=self.best_validation)
        checkpoint.update(monitor_mode=self.module.monitor_mode, higher_is_better=directions)
        checkpoint.update(finished=self.finished, unvalidated=self.unvalidated)

    def _note_best(self, score: float, step: int) -> None:
        self.best = score if math.isfinite(score) else None
        self.best_validation = {"step": step, "val": strict_json(self.validation.scores)}

    def _replace_best_score(self, trainer: Trainer, score: float) -> None:
        """Stores what best.ckpt has scored under today's code and data."""
        assert self.best_validation
        earlier = self.best_validation
        self._note_best(score * self.sign, earlier["step"])
        if self.best_validation != earlier and self.best is not None:
            rebase_early_stopping(trainer)
            for scheduler in self._plateau_schedulers():
                scheduler.best = score
        if self.report:
            checkpoint = read_checkpoint(self.folder.best) | self.folder.stored
            checkpoint.update(best=self.best, best_validation=self.best_validation)
            write_checkpoint(
                checkpoint | {"config": to_stored(self.folder.config)}, self.folder.best
            )
            scores = describe(self.validation.scores)
            print(f"best.ckpt, of step {earlier['step']}, now scores: {scores}", flush=True)

    def _plateau_schedulers(self) -> list[ReduceLROnPlateau]:
        schedulers = (phase.scheduler for phase in self.module.phases)
        return [each for each in schedulers if isinstance(each, ReduceLROnPlateau)]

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
        if score is None and not self.module.trainer.sanity_checking:  # which has no train/loss
            raise unknown_monitor(monitor, scores)
        return math.nan if score is None else score

    def _end_step(self, trainer: Trainer, stop: Reason | None, improved: bool = False) -> None:
        """Logs the step, saves the checkpoints that are due, and raises if the run must stop."""
        step = trainer.global_step
        self.finished = trainer.should_stop or step >= self.schedule.last_step
        before_slow_validation = self.slow_validation and self.schedule.after(step + 1).validate
        save = self.due.save or before_slow_validation or stop is not None
        save |= step == self.saved_step  # it was saved without this validation
        if save or improved:
            self.finite.check_state(step)
        try:
            if self.report:
                self.report.write(step, self.row, self.due.validate, flush=save or improved)
        finally:  # a logger that fails must not cost the checkpoint
            if improved:
                trainer.save_checkpoint(self.folder.best, weights_only=False)
            if self.finished and self.report:
                speed = self.stopwatch.read(whole_run=True)
                self.report.write_summary(step, speed, self.best_validation)
            if save:
                trainer.save_checkpoint(self.folder.last, weights_only=False)
                self.saved_step = step
        if self.report:
            self.report.show(step, self.row, self.due.validate)
        if stop and not self.finished:
            raise stop.error(step, self.folder.fresh)
        self.stopwatch.lap(None if save or self.due.validate else "working")
