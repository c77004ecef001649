import pytest

from rendering import SLUGS, own_config


@pytest.fixture
def trained(cli):
    """Trains a shipped task for two steps, into the folder `run`."""

    def train(task, *arguments):
        short = ["trainer.max_steps=2", "data.train.crop=16", "data.val.crop=24", "run_dir=run"]
        return cli("train", *own_config(task), *short, *arguments, package=SLUGS[task])

    return train
