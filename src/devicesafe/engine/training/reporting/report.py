"""Writes a run's console output, logs and summary. Only rank 0 does so."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from lightning.pytorch.loggers import Logger, TensorBoardLogger
from tensorboard.compat.proto.summary_pb2 import Summary

from ....failures import warn
from ...system.atomic import replacing, reporting_os_errors
from ..devices.layout import Layout
from ..records.run_folder import Position, RunFolder
from ..records.stored import read_json
from ..scoring.validation import Validation
from .hyperparameters import log_hyperparameters
from .logs import MetricsFile, describe, strict_json, write_preview
from .progress import ProgressBar


class Result(NamedTuple):
    closing_line: str
    summary: dict[str, Any] | None  # what summary.json holds; None if the run is unfinished
    run_dir: str

    @classmethod
    def of_finished_run(cls, folder: RunFolder, position: Position) -> "Result":
        summary = read_json(folder.summary)  # in which earlier releases had no `best`
        limit = "max_epochs" if folder.config.trainer.max_epochs else "max_steps"
        return cls(
            f"The run in {folder.path} has already finished, at step {position.step}. "
            f"Raise trainer.{limit} to extend it, or add --fresh to train it again.",
            summary and {"best": position.best_validation} | summary,
            folder.config.run_dir,
        )


def tensorboard_logger(folder: RunFolder, start: int) -> Logger:
    """Builds the run's TensorBoard logger, hiding what a killed run logged after step `start`."""
    return TensorBoardLogger(folder.path, "", "tensorboard", purge_step=start + 1)


class Report:
    """Sends each step's values to metrics.csv, the loggers and the console.

    The first of `loggers` must be the run's TensorBoard logger.
    """

    def __init__(
        self,
        folder: RunFolder,
        layout: Layout,
        validation: Validation,
        loggers: list[Logger],
        start: int,
    ) -> None:
        self.folder, self.layout, self.validation, self.start = folder, layout, validation, start
        with reporting_os_errors(folder.metrics):
            self.csv = MetricsFile(folder.metrics, start)
        self.loggers = loggers
        self.tensorboard: Any = loggers[0]
        self.summary: dict[str, Any] = {}
        self.bar = ProgressBar(
            start, None if folder.schedule.is_open_ended else folder.schedule.last_step
        )

    @contextlib.contextmanager
    def opened(self, warning_texts: Sequence[str], show_bar: bool) -> Iterator[None]:
        """Prints the opening line and the warnings, and shows the progress bar during the block."""
        print(self._opening_line(), flush=True)
        for text in warning_texts:
            warn(text)
        with reporting_os_errors(self.folder.path):
            log_hyperparameters(
                self.folder.config, self.loggers, ["loss", *self.validation.metrics]
            )
        with self.bar.shown() if show_bar else contextlib.nullcontext():
            yield

    def write(self, step: int, row: dict[str, float], validated: bool, flush: bool) -> None:
        """Logs a step, before its checkpoint is saved."""
        if not (row or flush):
            return
        with reporting_os_errors(self.folder.path):
            if row:
                self.csv.append({"step": step, **row})
                self._write_event(row, step)
                for logger in self.loggers[1:]:
                    logger.log_metrics(row, step)
            if validated and self.validation.preview:
                path = self.folder.path / f"pictures/{step:07}.png"
                image = write_preview(self.validation.preview, path)
                self.tensorboard.experiment.add_image("val/input_prediction_target", image, step)
            if flush:
                self.tensorboard.experiment.flush()
                for logger in self.loggers[1:]:
                    logger.save()

    def show(self, step: int, row: dict[str, float], validated: bool) -> None:
        """Prints a step. Call it after saving the checkpoint, since a full pipe blocks it."""
        if validated and self.validation.sets:
            print(f"step {step}: {describe(self.validation.scores)}", flush=True)
        self.bar.update(step, f"loss {row['train/loss']:.4g}" if "train/loss" in row else None)

    def write_summary(self, step: int, speed: dict[str, float], best: dict | None) -> None:
        self.summary = {
            "steps": step,
            "strategy": self.layout.strategy,
            "devices": self.layout.total_devices,
            **speed,
            "val": strict_json(self.validation.scores),
            "best": best,
        }
        if self.validation.baseline:
            self.summary["baseline"] = strict_json(self.validation.baseline)
        with replacing(self.folder.summary) as file:
            file.write(json.dumps(self.summary, indent=2).encode() + b"\n")

    def result(self) -> Result:
        scores = describe(self.validation.scores, self.validation.baseline)
        steps, path = self.summary["steps"], self.folder.path
        closing_line = f"Finished {steps} steps: {scores}. Results are in {path}"
        return Result(closing_line, self.summary, self.folder.config.run_dir)

    def _write_event(self, row: dict[str, float], step: int) -> None:
        """Writes the row as one event. `log_metrics` would open the file for each value."""
        values = [Summary.Value(tag=name, simple_value=value) for name, value in row.items()]
        self.tensorboard.experiment._get_file_writer().add_summary(Summary(value=values), step)

    def _opening_line(self) -> str:
        config, layout = self.folder.config, self.layout
        parts = layout.total_devices * config.trainer.accumulate_grad_batches
        per_device = config.micro_batch_size or config.batch_size // parts
        schedule = self.folder.schedule
        length = f"{schedule.last_step} steps"
        if schedule.is_open_ended:
            length = f"{config.trainer.max_epochs} epoch(s)"
        opening = f"Continuing from step {self.start}" if self.start else "Training"
        return (
            f"{opening}: strategy {layout.strategy}, "
            f"{layout.nodes} node(s), {layout.devices} {layout.accelerator} device(s) per node, "
            f"{config.batch_size} samples per step, in micro-batches of {per_device}, {length}"
        )
