"""What keeps a real GPU busy, observed on virtual ones."""

import json
from pathlib import Path

import pytest

from demo.config import load_config
from demo.training.devices.layout import Layout
from demo.training.loading.loader import Loader
from demo.training.loading.samples import Samples
from rendering import SLUGS, own_config

WAITS = "trainer.callbacks.waits={_target_: mine.CountWaits}"


@pytest.mark.parametrize(
    ("task", "way"),
    [
        ("denoise", ["--virtual-gpus=1", "trainer.gradient_clip_val=1"]),
        ("frames", ["--virtual-gpus=1", "trainer.accumulate_grad_batches=2"]),
        ("segment", ["--virtual-gpus=1", "trainer.precision=bf16-mixed"]),
        pytest.param(
            "denoise", ["--virtual-gpus=2", "trainer.strategy=ddp"], marks=pytest.mark.exhaustive
        ),
    ],
)
def test_no_step_waits_for_the_gpu_between_log_points(cli, task, way):
    small = ["data.train.crop=8", "data.val.crop=8", "trainer.max_steps=9"]
    cli(
        "train",
        *own_config(task),
        *small,
        *way,
        WAITS,
        "trainer.log_every_n_steps=4",
        package=SLUGS[task],
    )
    waits = json.loads(Path("waits.json").read_text())
    assert [step for step, places in waits.items() if places] == ["4", "8"], waits


def test_dp_replicas_keep_the_autocast_dtype(cli):
    model = "model={_target_: mine.ShowsDtype, in_features: 4, out_features: 1}"
    dp = ["--virtual-gpus=2", "trainer.strategy=dp", "trainer.precision=bf16-mixed"]
    out = cli("train", *dp, model, "trainer.max_steps=1").out
    assert {line for line in out.splitlines() if line.startswith("cuda")} == {
        "cuda:0 torch.bfloat16",
        "cuda:1 torch.bfloat16",
    }


def test_loaders_pin_memory_and_keep_their_workers(workdir):
    config = load_config("configs/default.yaml", ["workers=1"])
    loader = Loader(Samples(range(9)), [], config, Layout("single", "cuda", 1, 1)).data_loader
    assert loader.pin_memory
    assert loader.persistent_workers
