"""Data that is damaged in mid-run."""

from pathlib import Path

from lightning.pytorch import Callback

import mine
from devicesafe.failures import InputError


class Files(mine.PointFiles):
    def __getitem__(self, index):
        if not self.files[index].read_text():
            raise InputError(f"{self.files[index]} is damaged.")
        return super().__getitem__(index)


class Damages(Callback):
    """Empties or deletes a file at the end of a step."""

    def __init__(self, file, step, delete=False):
        self.file, self.step, self.delete = Path(file), step, delete

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step and trainer.is_global_zero:
            self.file.unlink() if self.delete else self.file.write_text("")
