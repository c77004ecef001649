"""One config gives one result, whatever runs it."""

import json

import pytest
import torch

import mine
from running import (
    ON_CPU,
    assert_same_weights,
    checkpoint,
    finish,
    free_port,
    imports_of,
    logged,
    model_weights,
    run,
    started,
    summary,
    torchrun,
)

# 41 samples in batches of 8 end each epoch on one sample, which leaves other ranks with none.
SETUP = [
    "model={_target_: mine.Net}",
    "data.train.jitter=0.1",
    "optimizer.momentum=0.9",
    "trainer.gradient_clip_val=0.5",
    "trainer.val_check_interval=12",
    "trainer.log_every_n_steps=1",
    "metrics.mae={_target_: torchmetrics.MeanAbsoluteError}",
    "metrics.l1={_target_: torch.nn.L1Loss}",
]
exhaustive = pytest.mark.exhaustive
WAYS = [
    pytest.param("single", 1, [ON_CPU, "trainer.accumulate_grad_batches=4"], id="accumulation"),
    pytest.param("single", 1, [ON_CPU, "workers=2"], id="workers"),
    pytest.param("dp", 4, ["--virtual-gpus=4", "trainer.strategy=dp"], id="virtual dp"),
    pytest.param("ddp", 2, ["--virtual-gpus=2"], id="virtual ddp", marks=exhaustive),
    pytest.param(
        "ddp",
        2,
        [ON_CPU, "trainer.devices=2", "trainer.accumulate_grad_batches=2", "val_batch_size=1"],
        id="ddp",
        marks=exhaustive,
    ),
    pytest.param(
        "fsdp",
        2,
        [ON_CPU, "trainer.strategy=fsdp", "trainer.devices=2", "trainer.shard=[Linear]"],
        id="fsdp",
        marks=exhaustive,
    ),
    pytest.param(
        "fsdp",
        2,
        ["--virtual-gpus=2", "trainer.strategy=fsdp", "trainer.shard=[Linear]"],
        id="virtual fsdp",
        marks=exhaustive,
    ),
    pytest.param(
        "ddp_spawn",
        2,
        [ON_CPU, "trainer.strategy=ddp_spawn", "trainer.devices=2", "workers=1"],
        id="ddp_spawn",
        marks=exhaustive,
    ),
    pytest.param(
        "ddp", 8, [ON_CPU, "trainer.devices=8"], id="a rank that never validates", marks=exhaustive
    ),
    pytest.param("fsdp", 1, [ON_CPU, "trainer.strategy=fsdp"], id="fsdp alone", marks=exhaustive),
    pytest.param(
        "fsdp",
        4,
        [ON_CPU, "trainer.strategy=fsdp", "trainer.devices=4", "trainer.accumulate_grad_batches=2"],
        id="fsdp on four",
        marks=exhaustive,
    ),
    pytest.param("single", 1, [ON_CPU, "trainer.compile=true"], id="compiled", marks=exhaustive),
    pytest.param(
        "ddp_find_unused_parameters_true",
        2,
        [ON_CPU, "trainer.strategy=ddp_find_unused_parameters_true", "trainer.devices=2"],
        id="by Lightning's name",
        marks=exhaustive,
    ),
    pytest.param(
        "lightning.pytorch.strategies.DDPStrategy",
        2,
        [
            ON_CPU,
            "trainer.strategy={_target_: lightning.pytorch.strategies.DDPStrategy}",
            "trainer.strategy.start_method=spawn",
            "trainer.devices=2",
        ],
        id="by target",
        marks=exhaustive,
    ),
]


@pytest.fixture
def compare(cli):
    """Compares `run` with a run in one process, and its scores with ones computed here."""

    def with_one_process(strategy, devices):
        cli("train", *SETUP, ON_CPU, "run_dir=one")
        assert_same_weights("run", "one", within=1e-5)
        for ours, theirs in zip(logged("run"), logged("one"), strict=True):
            assert float(ours["train/loss"]) == pytest.approx(float(theirs["train/loss"]), abs=1e-5)

        net = mine.Net()
        net.load_state_dict(model_weights())
        x, y = torch.utils.data.default_collate(list(mine.Points(7)))
        error = (net(x) - y).detach()
        mae = error.abs().mean().item()
        expected = {"samples": 7, "loss": error.square().mean().item(), "mae": mae, "l1": mae}
        assert summary()["val"] == pytest.approx(expected, rel=1e-5)
        assert (summary()["strategy"], summary()["devices"]) == (strategy, devices)
        return expected

    return with_one_process


@pytest.mark.parametrize(("strategy", "devices", "arguments"), WAYS)
def test_matches_one_process(cli, compare, strategy, devices, arguments):
    assert "Fix:" not in cli("train", *SETUP, *arguments).err  # no detector has found anything
    compare(strategy, devices)


@exhaustive
def test_torchrun_trains_and_evaluates(compare):
    out = run(torchrun(2, "train", *SETUP)).stdout
    assert out.count("strategy ddp, 1 node(s), 2 cpu device(s) per node, 8 samples per step") == 1
    expected = compare("ddp", 2)
    out = run(torchrun(2, "evaluate", "run/checkpoints/last.ckpt", "--json")).stdout
    assert json.loads(out) == pytest.approx(expected, rel=1e-5)


@exhaustive
def test_fsdp_scores_the_buffers_that_it_saves(cli):
    model = "model={_target_: torch.nn.BatchNorm1d, num_features: 4}"
    cli("train", model, "drop_last=true", ON_CPU, "trainer.strategy=fsdp", "trainer.devices=2")
    scores = json.loads(cli("evaluate", "run/checkpoints/last.ckpt", "--json").out)
    assert scores == pytest.approx(summary()["val"], rel=1e-5)


@pytest.mark.exhaustive
def test_two_nodes(compare):
    command = torchrun(1, "train", *SETUP, options=["--nnodes=2"], port=free_port())
    with started(command) as first, started(command) as second:
        out = finish(first).stdout + finish(second).stdout
    assert "2 node(s), 1 cpu device(s) per node" in out
    compare("ddp", 2)


def test_training_is_plain_sgd_on_the_whole_batch(cli):
    """The other tests compare runs with each other. This one ties them to the definition."""
    whole = [ON_CPU, "data.train.count=7", "trainer.accumulate_grad_batches=4"]
    cli("train", *whole, "trainer.max_steps=1")
    weight, bias = (w.requires_grad_() for w in checkpoint()["state_dict"].values())
    x, y = torch.utils.data.default_collate(list(mine.Points(7)))
    (x @ weight.T + bias - y).square().mean().backward()
    cli("train", *whole, "trainer.max_steps=2")
    torch.testing.assert_close(
        checkpoint()["state_dict"]["model.weight"], weight - 0.05 * weight.grad
    )


def test_nested_samples_and_a_loss_with_weights(cli):
    nested = [
        f"data.{split}={{_target_: mine.NestedPoints, count: 11}}" for split in ("train", "val")
    ]
    nested += ["model={_target_: mine.NestedNet, in_features: 4, out_features: 1}"]
    nested += ["loss={_target_: mine.LearntLoss}", "trainer.max_steps=4"]
    cli("train", *nested, ON_CPU, "run_dir=one")
    cli("train", *nested, "--virtual-gpus=4", "trainer.strategy=dp")
    assert_same_weights("run", "one", within=1e-5)
    assert checkpoint()["state_dict"]["loss.shift"] != 0


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("trainer.devices=3", "trainer.devices=3 contradicts the launcher"),
        ("trainer.num_nodes=2", "trainer.num_nodes=2 contradicts the launcher"),
        ("trainer.strategy=single", "trainer.strategy=single contradicts the launcher"),
        ("trainer.strategy=ddp_spawn", "trainer.strategy=ddp_spawn contradicts the launcher"),
    ],
)
def test_a_setting_that_contradicts_the_launcher(cli, monkeypatch, setting, message):
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert message in cli("train", setting, ON_CPU, status=2).err


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_dp_without_a_gpu_is_refused(cli):
    assert "--virtual-gpus" in cli("train", "trainer.strategy=dp", status=2).err


@exhaustive
def test_a_real_run_never_imports_the_simulator(workdir):
    imports = imports_of("train", "trainer.max_steps=1")
    assert "devicesafe.engine.training.run" in imports
    assert "devicesafe.simulator" not in imports
