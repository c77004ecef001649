"""What the tests' configs name as `_target_`."""

import signal

import torch
from lightning.pytorch import Callback

from {{ cookiecutter.project_slug }}.data import crops, folders, pictures


class NoisyPatches(torch.utils.data.Dataset):
    def __init__(self, root, count):
        self.files, self.count = folders.find_pictures(root), count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        picture = pictures.read_picture(self.files[index % len(self.files)])
        (clean,) = crops.Crop(16, augment=True)(picture)
        return clean + 0.2 * torch.randn(clean.shape), clean


class Terminate(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step + 1 == self.step:
            signal.raise_signal(signal.SIGTERM)
