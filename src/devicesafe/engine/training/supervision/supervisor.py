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

from ....failures import warn_once
from ...config.saved import to_stored
from ..lightning_module.hooks import ModuleHooks
from ..loading.batches import Batch
from ..loading.loader import Loader
from ..loading.stream_loader import StreamLoader
from ..records.checkpoints import read_checkpoint, write_checkpoint
from ..records.run_folder import Position, RunFolder
from ..reporting.logs import describe, strict_json
from ..reporting.report import Report
from ..reporting.rows import logged_by_callbacks, training_row
from ..reporting.stopwatch import Stopwatch
from ..scoring.validation import Validation
from ..trainer.lightning_internals import run_validation
from ..trainer.module import Experiment
from ..trainer.monitoring import unknown_monitor
from .finite import FiniteCheck
from .revalidating import (
    abandon_validation,
    load_weights_in_place,
    rebase_early_stopping,
)
from .stopping import Reason, StopRequests, command

SLOW_VALIDATION_SECONDS = 5
NO_LOSS = "the module gives no validation loss, so there is no best.ckpt: set checkpoint.monitor."


class Supervisor(Checkpoint):
    """Takes over after each step: see `after_step`.

    It subclasses `Checkpoint`, so that Lightning adds none of its own, and its hooks run last.
    """

    def __init__(
        self,
        module: Experiment,
        validation: Validation,
        folder: RunFolder,
        stops: StopRequests,
        time_limit: float | None,
        hooks: ModuleHooks | None,
    ) -> None:
        self.hooks = hooks  # of a LightningModule
        self.module, self.validation, self.folder, self.stops = module, validation, folder, stops
        self.group, self.schedule = module.group, folder.schedule
        self.time_limit = math.inf if time_limit is None else time_limit
        self.sign = 1 if module.monitor_mode == "min" else -1
        self.finite = FiniteCheck(module.objective, self.group)
        self.report: Report | None = None  # on rank 0
        self.row: dict[str, float] = {}
        self.finished = False
        self.unvalidated: dict[str, Any] | None = None
        self.slow_validation = True  # until one has been timed

    def start_at(self, position: Position, report: Report | None, loader: Loader) -> None:
        """Takes over the step and the best score of the run that is being resumed."""
        self.loader = loader
        self.saved_step, self.best, self.report = position.step, position.best, report
        self.position, self.best_validation = position, position.best_validation

    def after_step(self, unvalidated: dict[str, Any] | None = None) -> None:
        """All that follows a step, in order. `unvalidated` is what a failed validation has left."""
        trainer, step = self.module.trainer, self.module.global_step
        epochs = self.module.place.epoch + 1 if self.module.place.is_last else 0
        if isinstance(self.loader, StreamLoader):  # whose length was not known
            trainer.should_stop |= epochs >= (self.schedule.config.trainer.max_epochs or math.inf)
        stop = self._vote()
        due = self.schedule.after(step, trainer.should_stop, epochs)

        self.row = unvalidated["row"] if unvalidated else self._measure(step, due.log)
        if self.row:  # for callbacks to monitor
            trainer.callback_metrics.update({k: torch.tensor(v) for k, v in self.row.items()})

        validates, improved = due.validate or bool(unvalidated), False
        if validates:
            self._validate()
        if self.hooks:
            self.row = self.hooks.end_step(self.row)
        if validates:
            improved = self._follow_score(self._monitored(), step)
            stop = self._vote()  # EarlyStopping may have asked, or a signal have come since

        self.finished = trainer.should_stop or step >= self.schedule.last_step
        save = due.save or self.finished or stop is not None or bool(unvalidated)
        save |= self.slow_validation and self.schedule.after(step + 1).validate
        if save or improved:
            self.finite.check_state(step)
        try:
            if self.report:
                self.report.write(step, self.row, validates, flush=save or improved)
        finally:  # a logger that fails must not cost the checkpoint
            self._save(step, best=improved, last=save)

        if self.report:
            self.report.show(step, self.row, validates)
        if stop and not self.finished:
            raise stop.error(step, self.folder.fresh)
        self.stopwatch.lap(None if save or validates else "working")

    def save_after_failure(self) -> str:
        """Saves the last completed step when a batch cannot be loaded. Returns the remedy."""
        trainer, step = self.module.trainer, self.module.trainer.global_step
        if step and not trainer.sanity_checking:  # which runs on the weights of best.ckpt
            if trainer.validating:
                callbacks = trainer.callbacks  # type: ignore[attr-defined]
                others = [
                    each for each in callbacks if each not in (self, self.validation, self.hooks)
                ]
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
            self._score_best_again(trainer)
        if left := self.position.unvalidated:
            trainer.should_stop = left["ends_early"]
            self.after_step(left)
            trainer.should_stop = self.finished
        self.stopwatch.lap()

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        self.stopwatch.lap("waiting")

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

    def on_save_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        metrics = self.validation.metrics.items()
        directions = {name: getattr(metric, "higher_is_better", None) for name, metric in metrics}
        checkpoint.update(self.folder.stored, first_samples=self.schedule.samples)
        checkpoint.update(best=self.best, best_validation=self.best_validation)
        checkpoint.update(monitor_mode=self.module.monitor_mode, higher_is_better=directions)
        checkpoint.update(finished=self.finished, unvalidated=self.unvalidated)
        if isinstance(self.loader, StreamLoader) and self.loader.bookmark:
            checkpoint["stream"] = self.loader.bookmark.to_checkpoint()

    def _vote(self) -> Reason | None:
        """Votes with the other ranks on stopping, and on finishing early."""
        if time.monotonic() >= self.deadline:
            self.stops.request(Reason.TIME_IS_UP)
        trainer = self.module.trainer
        stop, trainer.should_stop = self.stops.agree(self.group, finish=trainer.should_stop)
        return stop

    def _measure(self, step: int, is_logged: bool) -> dict[str, float]:
        """Returns the step's row of the logs. Only that waits for the GPU."""
        for terms in self.module.step.losses.values():
            self.finite.note_loss(step, terms.total("loss"))
        row = {}
        if is_logged:
            self.finite.check_losses()
            row = training_row(self.module)
        self.stopwatch.lap("working", samples=self.module.batch_total)
        return logged_by_callbacks(self.module) | row | self.stopwatch.read() if is_logged else row

    def _validate(self, as_sanity_check: bool = False) -> None:
        """Adds the scores to the row."""
        if self.hooks:
            self.hooks.remember_state()
        if self.validation.sets:
            run_validation(self.module.trainer, as_sanity_check)
        self.slow_validation = self.group.broadcast(self.stopwatch.lap() > SLOW_VALIDATION_SECONDS)
        self.row |= logged_by_callbacks(self.module) | self.validation.columns

    def _monitored(self, is_required: bool = True) -> float:
        """The score that picks best.ckpt. A LightningModule need not give a validation loss."""
        monitor = self.module.config.checkpoint.monitor
        scores = self.row | {name.removeprefix("val/"): value for name, value in self.row.items()}
        if self.hooks:
            scores = {n: float(v) for n, v in self.hooks.view.callback_metrics.items()} | scores
        score = self.group.broadcast(scores.get(monitor))  # a callback's value may differ by rank
        if score is None and self.hooks and monitor == "loss":
            if self.report and self.validation.sets:
                warn_once(NO_LOSS, NO_LOSS)
        elif score is None and is_required:
            raise unknown_monitor(monitor, scores)
        return math.nan if score is None else score

    def _follow_score(self, score: float, step: int) -> bool:
        """Steps the schedulers that wait for a plateau. Returns whether the score is the best."""
        for scheduler in self._plateau_schedulers():
            scheduler.step(score)
        improved = math.isfinite(score) and (self.best is None or score * self.sign < self.best)
        if improved:
            self._note_best(score, step)
        return improved

    def _note_best(self, score: float, step: int) -> None:
        self.best = score * self.sign if math.isfinite(score) else None
        self.best_validation = {"step": step, "val": strict_json(self.validation.scores)}

    def _save(self, step: int, best: bool, last: bool) -> None:
        if best:
            self.module.trainer.save_checkpoint(self.folder.best, weights_only=False)
        if self.finished and self.report:
            speed = self.stopwatch.read(whole_run=True)
            self.report.write_summary(step, speed, self.best_validation)
        if last:
            self.module.trainer.save_checkpoint(self.folder.last, weights_only=False)
            self.saved_step = step

    def _score_best_again(self, trainer: Trainer) -> None:
        """Stores what best.ckpt scores under today's code and data."""
        assert self.best_validation
        earlier = self.best_validation
        load_weights_in_place(trainer, self.folder.best, to_train=False)
        self._validate(as_sanity_check=True)
        score = self._monitored(is_required=False)  # there is no train/loss now
        self._note_best(score, earlier["step"])
        if self.best_validation != earlier and self.best is not None:
            rebase_early_stopping(trainer)
            for scheduler in self._plateau_schedulers():
                scheduler.best = score
        if self.report:
            checkpoint = read_checkpoint(self.folder.best) | self.folder.stored
            checkpoint.update(best=self.best, best_validation=self.best_validation)
            checkpoint.update(config=to_stored(self.folder.config))
            write_checkpoint(checkpoint, self.folder.best)
            scores = describe(self.validation.scores)
            print(f"best.ckpt, of step {earlier['step']}, now scores: {scores}", flush=True)
        load_weights_in_place(trainer, self.folder.last, to_train=True)
        if self.hooks:
            self.hooks.forget_validation()

    def _plateau_schedulers(self) -> list[ReduceLROnPlateau]:
        schedulers = (phase.scheduler for phase in self.module.phases)
        return [each for each in schedulers if isinstance(each, ReduceLROnPlateau)]
