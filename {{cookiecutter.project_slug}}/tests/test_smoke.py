"""Trains `GradientLoss` end to end, on real GPUs where there are some."""

import csv
import sys

import pytest
import torch

from tests.parts import SmallDenoiser

needs_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two real GPUs")
needs_torchrun = pytest.mark.skipif(
    sys.platform == "win32", reason="torchrun needs libuv, which torch's Windows builds may lack"
)
DP, DDP = "trainer.strategy=dp", "trainer.strategy=ddp"


@pytest.mark.parametrize(
    ("arguments", "ranks"),
    [
        pytest.param(["trainer.strategy=single", "workers=1"], None, id="one process"),
        pytest.param([], 2, id="torchrun with two", marks=needs_torchrun),
        pytest.param([DP, "--virtual-gpus=4"], None, id="dp on four virtual GPUs"),
        pytest.param([DDP, "--virtual-gpus=2"], None, id="ddp on two virtual GPUs"),
        pytest.param([DP, "trainer.devices=2"], None, id="dp", marks=needs_gpus),
    ],
)
def test_gradient_loss_trains(train, tmp_path, pytestconfig, arguments, ranks):
    if not list(pytestconfig.rootpath.glob("src/*/losses/gradient.py")):  # it may be deleted
        arguments = [*arguments, "loss._target_=torch.nn.L1Loss"]
    checkpoint = train("smoke", "--config=tests/smoke.yaml", *arguments, ranks=ranks)

    with open(tmp_path / "smoke/metrics.csv", encoding="utf-8", newline="") as file:
        losses = [float(row["val/loss"]) for row in csv.DictReader(file)]
    assert losses[-1] < 0.8 * losses[0]

    assert checkpoint["global_step"] == 30
    weights = {key.removeprefix("model."): value for key, value in checkpoint["state_dict"].items()}
    SmallDenoiser().load_state_dict(weights)
