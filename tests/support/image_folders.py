"""Writes small folders of images, and trains an example on them for one step."""

from pathlib import Path

import numpy as np

from image_files import PHOTO, WHITE_BLOB, save
from rendering import SLUGS, project

QUICK = ["trainer.max_steps=1", "data.train.crop=16", "batch_size=2", "model.width=4"]


def touch(root, names):
    for name in names:
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).touch()


def write_images(root, numbers, masks=False):
    for number in numbers:
        save(f"{root}/images/{number}.png", np.roll(PHOTO, number, axis=1))
        if masks:
            save(f"{root}/masks/{number}.png", WHITE_BLOB)


def train(cli, task, *settings, status=0):
    config = f"--config={project(task)}/configs/default.yaml"
    return cli(
        "train", config, *QUICK, "run_dir=run", *settings, package=SLUGS[task], status=status
    )
