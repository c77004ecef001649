"""What happens between two steps: validate, log, save, stop.

`last.ckpt` is written last. Whatever a kill cuts short before that, the resumed run does again.
A stop cannot wait for a long validation, so the step before one is saved.
"""

import math
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint

from ..errors import Failure
from .batches import Batch
from .layout import Layout
from .report import Report, Stopwatch
from .run_folder import RunFolder
from .stopping import StopSignals

LONG = 5  # seconds of validation
STOPPED = "Stopped and saved at step {}. Run the same command to continue."


class Supervisor(Checkpoint):
    """As a `Checkpoint` it runs after the user's callbacks, and so saves their latest state."""

    def __init__(self, folder: RunFolder, layout: Layout, signals: StopSignals) -> None:
        self.folder, self.layout, self.signals = folder, layout, signals
        self.config = folder.config
        self.best: float | None = None
        self.row: dict[str, float] = {}
        self.report: Report | None = None
        self.long_validation = True  # until one has been timed

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if trainer.is_global_zero:
            self.report = Report(trainer, self.folder, self.layout)
        self.watch, self.saved = Stopwatch(), trainer.global_step

    def on_train_batch_start(self, trainer: Trainer, module: Any, *_: Any) -> None:
        self.watch.lap("waiting")

    def on_train_batch_end(
        self, trainer: Trainer, module: Any, outputs: Any, batch: Batch, batch_idx: int
    ) -> None:
        if (batch_idx + 1) % trainer.accumulate_grad_batches:
            self.watch.lap("working")
            return
        step, settings = trainer.global_step, self.config.trainer
        if step == settings.max_steps:
            trainer.should_stop = True  # makes Lightning validate now, whatever the interval
        validates = trainer.should_stop or self._validates(step)
        logs = validates or step % settings.log_every_n_steps == 0
        self.row = {f"train/{k}": v for k, v in module.read_losses().items()} if logs else {}
        self.watch.totals["samples"] += batch.total
        self.watch.lap("working")
        if logs:
            self.row |= {"lr": float(trainer.optimizers[0].param_groups[0]["lr"])}
            self.row |= self.watch.read()
            trainer.callback_metrics.update({k: torch.tensor(v) for k, v in self.row.items()})
        if not validates:
            self._end_step(trainer, module)

    def on_validation_batch_start(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if self.saved == trainer.global_step - 1 and (stop := self.signals.agree(after=LONG)):
            raise stop(STOPPED.format(self.saved))

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        self.long_validation = module.group.from_first(self.watch.lap() > LONG)
        self.row |= {f"val/{name}": score for name, score in module.scores.items()}
        if self.report:
            self.report.validated(module)
            if trainer.should_stop:
                self.report.summarise(module, self.watch.read(whole_run=True))
        score = module.scores[module.monitor] * (1 if module.mode == "min" else -1)
        improved = math.isfinite(score) and (self.best is None or score < self.best)
        self.best = score if improved else self.best
        self._end_step(trainer, module, improved)

    def _validates(self, step: int) -> bool:
        settings = self.config.trainer
        return step % settings.val_check_interval == 0 or step == settings.max_steps

    def _end_step(self, trainer: Trainer, module: Any, improved: bool = False) -> None:
        step, stop = trainer.global_step, self.signals.agree()
        due = stop or trainer.should_stop or step % self.config.checkpoint.every_n_steps == 0
        due = due or (self.long_validation and self._validates(step + 1))
        if self.report:
            self.report.advance()
            if self.row:
                self.report.log(self.row)
        if due or improved:
            _require_finite(trainer, module)
            if self.report:
                self.report.flush()
        if improved:
            trainer.save_checkpoint(self.folder.best, weights_only=False)
        if due:
            trainer.save_checkpoint(self.folder.last, weights_only=False)
            self.saved = step
        if stop and not trainer.should_stop:
            raise stop(STOPPED.format(step))
        self.watch.lap(None if due or "val/loss" in self.row else "working")

    def close(self) -> None:
        if self.report:
            self.report.close()

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict) -> None:
        checkpoint.update(best=self.best, samples=self.folder.samples, finished=trainer.should_stop)

    def on_load_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict) -> None:
        self.best = checkpoint["best"]


def _require_finite(trainer: Trainer, module: Any) -> None:
    """A finite loss can still have had an infinite gradient, so the weights count too."""
    if module.unread:
        module.read_losses()
    weights = [w for group in trainer.optimizers[0].param_groups for w in group["params"]]
    shards = [w.to_local() if hasattr(w, "to_local") else w for w in weights]
    broken = torch.stack([~shard.isfinite().all() for shard in shards]).sum().cpu()
    if module.group.sum(broken):
        raise Failure(
            f"the weights are not finite after step {trainer.global_step}. "
            "The checkpoints are kept."
        )
