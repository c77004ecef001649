"""The one LightningModule, for every task and strategy."""

from dataclasses import asdict
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..config import Config, build, locate
from ..errors import Failure, InputError, suggest
from .batches import Batch
from .checkpoints import FORMAT_VERSION
from .group import Group
from .objective import Objective
from .scores import Scores
from .seeding import seed_all
from .strategies import DataParallelStrategy


class Experiment(LightningModule):
    objective: Objective

    def __init__(
        self, config: Config, objective: Objective, metrics: dict, val_set: Any, group: Group
    ) -> None:
        super().__init__()
        self.config, self.metrics, self.val_set, self.group = config, metrics, val_set, group
        self.model, self.loss = objective.model, objective.loss
        self.__dict__["objective"] = objective  # unregistered, so that weights stay `model.*`
        self.unread: list[tuple[int, dict[str, Tensor]]] = []  # losses that are still on the GPU
        self.scores: dict[str, float] = {}
        self.baseline: dict[str, float] = {}
        self.preview: list[Tensor] = []
        self.monitor, self.mode = config.checkpoint.monitor, config.checkpoint.mode
        # A metric with several values names them after itself: r2_0, r2_1.
        names = [name for name in metrics if f"{self.monitor}_".startswith(f"{name}_")]
        if not names:
            self._require_monitor(["loss", *metrics])
        if self.mode == "auto":
            higher = names and getattr(metrics[max(names)], "higher_is_better", False)
            self.mode = "max" if higher else "min"

    def forward(self, batch: Batch, keep_prediction: bool = False) -> tuple[dict[str, Tensor], Any]:
        """Each loss term's sum over the batch, and the prediction."""
        args = batch.input, batch.target, keep_prediction
        if isinstance(strategy := self.trainer.strategy, DataParallelStrategy):
            sums, prediction = strategy.run(self.objective, *args)
        else:
            sums, prediction = self.objective(*args)
        return {name: value.sum() for name, value in sums.items()}, prediction

    def on_before_batch_transfer(self, batch: Batch | InputError, dataloader_idx: int) -> Batch:
        if isinstance(batch, InputError):
            raise batch
        return batch

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        accumulate = self.trainer.accumulate_grad_batches
        self._seed(self.global_step, batch_idx % accumulate)
        sums, _ = self(batch)
        weight = bool(batch.rows) / batch.total
        self.unread.append(
            (self.global_step + 1, {k: v.detach() * weight for k, v in sums.items()})
        )
        # Gradients get averaged over ranks and accumulation steps, but ours must add up.
        return sums["loss"] * (weight * self.trainer.world_size * accumulate)

    def read_losses(self) -> dict[str, float]:
        """The latest step's losses over all ranks. It waits for the GPU, so call it rarely."""
        steps, losses = zip(*self.unread, strict=True)
        self.unread = []
        table = self.group.sum(torch.stack([row["loss"] for row in losses]).double().cpu())
        for step, finite in zip(steps, table.isfinite().tolist(), strict=True):
            if not finite:
                raise Failure(f"the loss is not finite at step {step}. The checkpoints are kept.")
        latest = losses[-self.trainer.accumulate_grad_batches :]
        terms = torch.tensor([sum(float(row[name]) for row in latest) for name in latest[0]])
        return dict(zip(latest[0], self.group.sum(terms).tolist(), strict=True))

    def on_validation_start(self) -> None:
        self.tallies = Scores(self.metrics, self.device), Scores(self.metrics, self.device)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._seed("val", batch_idx)
        wants_preview = batch_idx == 0 and hasattr(self.val_set, "preview")
        sums, prediction = self(batch, keep_prediction=bool(self.metrics) or wants_preview)
        with torch.autocast(self.device.type, enabled=False):
            self.tallies[0].add(sums, batch.rows, prediction, batch.target)
            if hasattr(self.val_set, "baseline"):
                self.tallies[1].add(
                    {}, batch.rows, self.val_set.baseline(batch.input), batch.target
                )
            if wants_preview:
                self.preview = self.val_set.preview(batch.input, prediction, batch.target)

    def on_validation_epoch_end(self) -> None:
        self.scores = self.tallies[0].compute(self.group)
        if hasattr(self.val_set, "baseline"):
            self.baseline = self.tallies[1].compute(self.group)
            del self.baseline["samples"]
        for name, score in self.scores.items():  # for callbacks such as EarlyStopping
            self.log(f"val/{name}", float(score), logger=False)
        self._require_monitor(list(self.scores))
        for entry in self.trainer.lr_scheduler_configs:
            if isinstance(entry.scheduler, ReduceLROnPlateau):
                entry.scheduler.step(self.scores[self.monitor])

    def configure_optimizers(self) -> Any:
        optimizer = build(self.config.optimizer, "optimizer", self.parameters())
        if (block := self.config.scheduler) is None:
            return optimizer
        plateau = locate(block, "scheduler") is ReduceLROnPlateau
        scheduler = build({"mode": self.mode} | block if plateau else block, "scheduler", optimizer)
        # A run is one epoch to Lightning, so "epoch" leaves a plateau scheduler to us.
        interval = "epoch" if isinstance(scheduler, ReduceLROnPlateau) else "step"
        return [optimizer], [{"scheduler": scheduler, "interval": interval, "monitor": "val/loss"}]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(format_version=FORMAT_VERSION, config=asdict(self.config))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Lightning's saved counters depend on accumulation and on the hook that saved them.

        The step says it all, so the loop starts afresh with its totals set from that.
        """
        del checkpoint["loops"]
        step, loop = checkpoint["global_step"], self.trainer.fit_loop.epoch_loop
        loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
        loop.batch_progress.increment_by(step * self.trainer.accumulate_grad_batches)
        loop._batches_that_stepped = step

    def _require_monitor(self, scores: list[str]) -> None:
        if self.monitor not in scores:
            hint = suggest(self.monitor, scores)
            raise InputError(f"checkpoint.monitor={self.monitor} is no score. {hint}")

    def _seed(self, *position: int | str) -> None:
        """Dropout then draws the same after a resume."""
        cuda = self.device.type == "cuda"
        seed_all(self.config.seed, "step", *position, self.global_rank, cuda=cuda)
