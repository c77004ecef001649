"""A user's callbacks that log, stop the run, or disturb it."""

import atexit
import json
import os
import time
from pathlib import Path

from lightning.pytorch import Callback


class ExhaustedCallback(Callback):
    def __init__(self, hook):
        setattr(self, hook, lambda *_: next(iter([])))


class Logs(Callback):
    def on_train_batch_end(self, trainer, *_):
        self.log("twice", 2.0 * trainer.global_step)

    def on_validation_epoch_end(self, trainer, module):
        self.log("distance", abs(trainer.global_step - 12.0))


class FinishesOnOneRank(Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 7 and trainer.global_rank == trainer.world_size - 1:
            trainer.should_stop = True


class Chatters(Callback):
    def on_train_batch_start(self, *_):
        print("é → " * 500, flush=True)


class UploadsAtExit(Callback):
    def on_train_end(self, trainer, module):
        if trainer.is_global_zero:
            atexit.register(lambda: (time.sleep(12), Path("uploaded").touch()))


class FillsTheDisk(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 6:
            os.system(f"cat /dev/zero > {trainer.default_root_dir}/../filler 2>/dev/null")


class SeesWeights(Callback):
    """Notes the first weight in each hook of a validation, and saves a checkpoint in the last."""

    def __init__(self):
        self.seen = []

    def note(self, trainer, module, *_):
        self.seen.append(next(module.parameters()).flatten()[0].item())

    on_validation_start = on_validation_epoch_start = on_validation_epoch_end = note

    def on_validation_end(self, trainer, module):
        self.note(trainer, module)
        Path("seen.json").write_text(json.dumps(self.seen))
        trainer.save_checkpoint("mine/checkpoints/last.ckpt")
