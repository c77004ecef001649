"""Rank 0's account of a run: the progress bar, the logs and the summary."""

import json
import time
from typing import Any

from lightning.pytorch import Trainer
from rich import progress

from .atomic import replacing, reporting_os_errors
from .layout import Layout
from .logs import MetricsFile, describe, strict_json, write_preview
from .module import Experiment
from .run_folder import RunFolder


class Stopwatch:
    """Splits training time into waiting for data and the rest, without validation and saves."""

    def __init__(self) -> None:
        self.totals = {"samples": 0.0, "waiting": 0.0, "working": 0.0}
        self.last_read = dict(self.totals)
        self.mark = time.perf_counter()

    def lap(self, spent_on: str | None = None) -> float:
        before, self.mark = self.mark, time.perf_counter()
        if spent_on:
            self.totals[spent_on] += self.mark - before
        return self.mark - before

    def read(self, whole_run: bool = False) -> dict[str, float]:
        since = {} if whole_run else self.last_read
        samples, waiting, working = (v - since.get(k, 0) for k, v in self.totals.items())
        self.last_read = dict(self.totals)
        seconds = waiting + working
        return {"samples_per_second": samples / seconds, "data_wait_share": waiting / seconds}


class Report:
    def __init__(self, trainer: Trainer, folder: RunFolder, layout: Layout) -> None:
        self.trainer, self.folder, self.layout = trainer, folder, layout
        self.csv = MetricsFile(folder.path / "metrics.csv", trainer.global_step)
        self.tensorboard: Any = trainer.loggers[0]
        columns = (
            progress.MofNCompleteColumn(),
            progress.BarColumn(),
            progress.TimeRemainingColumn(),
        )
        self.bar = progress.Progress(*columns, "{task.description}", transient=True)
        self.bar.add_task("", total=trainer.max_steps, completed=trainer.global_step)
        if self.bar.console.is_terminal:
            self.bar.start()

    def advance(self) -> None:
        self.bar.update(self.bar.task_ids[0], completed=self.trainer.global_step)

    def log(self, row: dict[str, float]) -> None:
        step = self.trainer.global_step
        self.bar.update(self.bar.task_ids[0], description=f"loss {row['train/loss']:.4g}")
        with reporting_os_errors(self.folder.path):
            self.csv.append({"step": step, **row})
            for logger in self.trainer.loggers:
                logger.log_metrics(row, step)

    def validated(self, module: Experiment) -> None:
        step = self.trainer.global_step
        print(f"step {step}: {describe(module.scores)}", flush=True)
        if module.preview:
            sheet = write_preview(module.preview, self.folder.path / f"pictures/{step:07}.png")
            with reporting_os_errors(self.folder.path):
                self.tensorboard.experiment.add_image("val/input_prediction_target", sheet, step)

    def flush(self) -> None:
        with reporting_os_errors(self.folder.path):
            self.tensorboard.experiment.flush()
            for logger in self.trainer.loggers[1:]:
                logger.save()

    def summarise(self, module: Experiment, speed: dict[str, float]) -> None:
        summary = {
            "steps": self.trainer.global_step,
            "strategy": self.layout.strategy,
            "devices": self.layout.devices * self.layout.nodes,
            **speed,
            "val": strict_json(module.scores),
        }
        if module.baseline:
            summary["baseline"] = strict_json(module.baseline)
        with replacing(self.folder.summary) as file:
            file.write(json.dumps(summary, indent=2).encode() + b"\n")

    def close(self) -> None:
        if self.bar.console.is_terminal:
            self.bar.stop()
