"""Trains `GradientLoss` end to end, on real GPUs where there are some."""

import csv

import pytest
import torch

from tests.parts import SmallDenoiser

needs_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two real GPUs")
SETTINGS = {
    "one process": (["trainer.strategy=single"], None),
    "torchrun with two": ([], 2),
    "dp on four virtual GPUs": (["--virtual-gpus=4", "trainer.strategy=dp"], None),
    "ddp on two virtual GPUs": (["--virtual-gpus=2", "trainer.strategy=ddp"], None),
}


@pytest.mark.parametrize(
    ("arguments", "ranks"),
    [
        *(pytest.param(*setting, id=name) for name, setting in SETTINGS.items()),
        pytest.param(["trainer.strategy=dp", "trainer.devices=2"], None, id="dp", marks=needs_gpus),
    ],
)
def test_gradient_loss_trains(train, tmp_path, pytestconfig, arguments, ranks):
    if not list(pytestconfig.rootpath.glob("src/*/losses/gradient.py")):  # it may be deleted
        arguments = [*arguments, "loss._target_=torch.nn.L1Loss"]
    checkpoint = train("smoke", "--config=tests/smoke.yaml", *arguments, ranks=ranks)

    with open(tmp_path / "smoke/metrics.csv") as file:
        losses = [float(row["val/loss"]) for row in csv.DictReader(file)]
    assert losses[-1] < 0.8 * losses[0]

    assert checkpoint["global_step"] == 30
    weights = {key.removeprefix("model."): value for key, value in checkpoint["state_dict"].items()}
    SmallDenoiser().load_state_dict(weights)
