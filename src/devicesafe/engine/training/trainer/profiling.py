"""Profiles a few steps on rank 0, for `trainer.profile_steps`."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import profiler

WARMUP_STEPS = 2  # the first ones allocate memory and choose kernels


class Profile(Callback):
    """Writes profile.txt and profile.json into the run folder."""

    def __init__(self, steps: int, last_step: int, folder: Path) -> None:
        self.warmup = min(WARMUP_STEPS, max(last_step - steps, 0))
        self.end, self.folder = min(self.warmup + steps, last_step), folder
        self.profile: profiler.profile | None = None

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        in_window = self.warmup <= trainer.global_step < self.end
        if in_window and self.profile is None and trainer.is_global_zero:
            self.profile = profiler.profile(record_shapes=True, acc_events=True)
            self.profile.start()

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        if trainer.global_step == self.end:
            self._write(module)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._write(module)

    def on_exception(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        self._write(module)

    def _write(self, module: LightningModule) -> None:
        if self.profile is None:
            return
        profile, self.profile = self.profile, None
        profile.stop()
        order = "self_device_time_total" if module.on_gpu else "self_cpu_time_total"
        table, trace = self.folder / "profile.txt", self.folder / "profile.json"
        table.write_text(profile.key_averages().table(sort_by=order, row_limit=30), "utf-8")
        profile.export_chrome_trace(str(trace))
        print(f"The profile is in {table}. Open {trace} in Perfetto for a timeline.", flush=True)
