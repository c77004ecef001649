"""What keeps a real GPU busy, observed on virtual ones."""

import contextlib
import json
import os
from pathlib import Path

import pytest

from demo import load_config
from devicesafe import virtual_gpus
from devicesafe.engine.training.devices.layout import Layout
from devicesafe.engine.training.loading.loader import Loader
from devicesafe.engine.training.loading.samples import Samples
from devicesafe.engine.training.loading.validation_batches import validation_plans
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


def test_weight_averaging_waits_in_each_step_as_the_manual_says(cli):
    average = "trainer.callbacks.ema={_target_: lightning.pytorch.callbacks.EMAWeightAveraging}"
    cli("train", "--virtual-gpus=1", average, WAITS, "trainer.max_steps=4")
    waits = json.loads(Path("waits.json").read_text())
    assert [step for step, places in waits.items() if places] == ["1", "2", "3"], waits


def test_dp_replicas_keep_the_autocast_dtype(cli):
    model = "model={_target_: mine.ShowsDtype, in_features: 4, out_features: 1}"
    dp = ["--virtual-gpus=2", "trainer.strategy=dp", "trainer.precision=bf16-mixed"]
    out = cli("train", *dp, model, "trainer.max_steps=1").out
    assert {line for line in out.splitlines() if line.startswith("cuda")} == {
        "cuda:0 torch.bfloat16",
        "cuda:1 torch.bfloat16",
    }


class WorkerIds:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return os.getpid(), 0


def validation_loader(accelerator, *overrides):
    config = load_config("configs/default.yaml", overrides)
    layout = Layout("single", accelerator, 1, 1)
    plans = validation_plans(config, layout, samples=8, loss_of_batch=False)
    return Loader(Samples(WorkerIds()), plans, config, layout)


def test_batches_for_a_gpu_are_in_pinned_memory(workdir):
    with virtual_gpus(1):
        (batch,) = validation_loader("cuda")
        assert batch.micro_batches[0].input.is_pinned()


def test_each_validation_reuses_the_same_worker(workdir):
    with contextlib.closing(validation_loader("cpu", "workers=1")) as loader:
        (first,) = loader
        (second,) = loader
    assert first.micro_batches[0].input[0] != os.getpid()
    assert first.micro_batches[0].input[0] == second.micro_batches[0].input[0]
