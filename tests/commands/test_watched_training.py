"""`train --virtual-gpus` runs under the detectors: they find a user's faults, and none of ours."""

import pytest

from demo import load_config, train
from devicesafe import DeviceError
from running import HARD, fault

exhaustive = pytest.mark.exhaustive


@exhaustive
def test_a_collective_on_one_rank_ends_the_run_with_its_line(cli):
    model = [
        "model={_target_: mistakes.ReducesOnOneRank, in_features: 4, out_features: 1}",
        "check.skip=[split]",
    ]
    error = cli("train", "--virtual-gpus=2", *model, status=1).err
    assert "error [collective_mismatch]\n      torch.distributed.all_reduce(x.new_ones(7))" in error
    assert "Traceback" not in error


def test_a_stray_tensor_is_one_finding_and_still_a_device_error(cli):
    model = "model={_target_: mistakes.AddsCpuOnes, in_features: 4, out_features: 1}"
    error = cli("train", "--virtual-gpus=2", "trainer.strategy=dp", model, status=1).err
    assert "error [device_mix]\n      ones = torch.ones(self.out_features)" in error
    with pytest.raises(DeviceError):
        train(load_config("configs/default.yaml", [model, "trainer.devices=1"]), virtual_gpus=1)


@exhaustive
def test_a_rank_that_raises_is_no_hang(cli):
    error = cli("train", "--virtual-gpus=2", fault("raise", 3, rank=1), status=1).err
    assert "ZeroDivisionError: my own mistake" in error
    assert "[deadlock]" not in error


@exhaustive
@pytest.mark.parametrize(
    "settings",
    [
        ["trainer.strategy=ddp", "trainer.accumulate_grad_batches=2", "workers=1"],
        ["trainer.strategy=ddp", "micro_batch_size=2", "trainer.precision=16-mixed"],
        ["trainer.strategy=fsdp"],
    ],
    ids=["ddp", "fixed split", "fsdp"],
)
def test_our_engine_gets_no_finding_through_a_stop_a_resume_and_an_evaluation(cli, settings):
    common = ["--virtual-gpus=2", *settings]
    stop = "trainer.callbacks.stop={_target_: mine.Terminate, step: 8}"
    printed = cli("train", *HARD, *common, stop, status=143).err
    printed += cli("train", *HARD, *common).err
    printed += cli("evaluate", "run/checkpoints/last.ckpt", *common).err
    assert "Fix:" not in printed
