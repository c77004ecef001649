"""Parameter groups, schedulers, epochs, and optimizers with needs of their own."""

import math
from pathlib import Path

import pytest
import torch

from recipes import NET, settings
from running import ON_CPU, assert_same_weights, checkpoint, fault, logged, summary

EVERY_STEP = "trainer.log_every_n_steps=1"
WARMUP = "scheduler={_target_: demo.schedulers.WarmupCosine, warmup_steps: 4}"
SEQUENTIAL = (
    "scheduler={_target_: torch.optim.lr_scheduler.SequentialLR, milestones: [4], schedulers: ["
    "{_target_: torch.optim.lr_scheduler.LinearLR, start_factor: 0.25, total_iters: 3}, "
    "{_target_: torch.optim.lr_scheduler.CosineAnnealingLR}]}"
)


def test_each_groups_rate_is_logged(cli):
    cli("train", *settings("groups"), "param_groups.model.0.*.lr=0.3")
    rates = {name: float(rate) for name, rate in logged()[0].items() if name.startswith("lr")}
    assert rates == {
        "lr": 0.05,
        "lr/default": 0.05,
        "lr/model.0.*": 0.3,
        "lr/model.0.*+*.bias": 0.01,
        "lr/*.bias": 0.01,
    }


@pytest.mark.parametrize("command", ["train", "check"])
@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ("{modle.0.*: {lr: 1}}", "matches no trained parameter. Did you mean model.0.*?"),
        ("{model.*: {momentun: 1}}", "SGD has no setting momentun. Did you mean momentum?"),
        ("{model.*: {lr: -1}}", "lr must be a number of 0 or more"),
        ("{model.*: 0.1}", "needs settings"),
    ],
)
def test_a_bad_group_is_refused(cli, command, groups, message):
    assert message in cli(command, NET, f"param_groups={groups}", status=2).err
    assert not Path("run").exists()


def test_a_scheduler_must_not_drop_the_groups_rates(cli):
    command = [
        "train",
        *settings("groups"),
        "scheduler._target_=torch.optim.lr_scheduler.OneCycleLR",
    ]
    assert "a rate for each of: default, " in cli(*command, "scheduler.max_lr=0.1", status=2).err
    cli(*command, "scheduler.max_lr=[0.1, 0.2, 0.01, 0.01]")


def test_reordered_groups_are_another_experiment(cli):
    first, second = "model.*: {lr: 0.1}", "'*.bias': {lr: 0.2}"
    cli("train", f"param_groups={{{first}, {second}}}")
    assert "the order of" in cli("train", f"param_groups={{{second}, {first}}}", status=2).err


@pytest.mark.parametrize("scheduler", [WARMUP, SEQUENTIAL], ids=["WarmupCosine", "SequentialLR"])
@pytest.mark.parametrize("stop", [2, 4, 7])
def test_warm_up_and_cosine_decay_through_a_stop(cli, scheduler, stop):
    command = ["train", scheduler, "trainer.max_epochs=2", EVERY_STEP]
    cli(*command, fault("SIGTERM", stop), status=143)
    cli(*command)
    # A row holds the rate that the next step uses.
    factors = [0.5, 0.75, 1, *((1 + math.cos(math.pi * step / 8)) / 2 for step in range(9))]
    assert [float(row["lr"]) / 0.05 for row in logged()] == pytest.approx(factors)


def test_a_schedule_over_the_runs_length_cannot_be_extended(cli):
    cli("train", WARMUP)
    error = cli("train", WARMUP, "trainer.max_steps=40", status=2).err
    assert "scheduler.total_steps (30 -> 40)" in error


@pytest.mark.parametrize(
    ("arguments", "steps"),
    [
        (["trainer.max_epochs=6"], 36),
        (["trainer.max_epochs=2", "drop_last=true"], 10),
        (["trainer.max_steps=7", "trainer.max_epochs=2"], 7),
    ],
)
def test_epochs_replace_an_inherited_step_limit(cli, arguments, steps):
    cli("train", *arguments)
    assert summary()["steps"] == steps


def test_more_epochs_extend_a_run(cli):
    Path("configs/epochs.yaml").write_text("extends: default.yaml\ntrainer: {max_epochs: 6}")
    cli("train", "trainer.max_epochs=1")
    assert "Raise trainer.max_epochs" in cli("train", "trainer.max_epochs=1").out
    cli("train", "--config=configs/epochs.yaml")
    cli("train", "trainer.max_steps=36", "run_dir=steps")
    assert_same_weights("run", "steps")


@pytest.mark.exhaustive
def test_lbfgs_agrees_on_one_rank_and_two(cli):
    lbfgs = "optimizer={_target_: torch.optim.LBFGS, max_iter: 3, line_search_fn: strong_wolfe}"
    command = ["train", lbfgs, ON_CPU, "trainer.max_steps=3", "trainer.precision=64-true"]
    cli(*command, "run_dir=one")
    cli(*command, "trainer.devices=2", "trainer.timeout=30")
    assert_same_weights("run", "one", within=1e-9)


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_a_fused_optimizer_is_clipped_under_mixed_precision(cli, precision):
    command = ["train", "--virtual-gpus=1", f"trainer.precision={precision}"]
    command += ["trainer.gradient_clip_val=0.1", "trainer.max_steps=9"]
    cli(*command, "optimizer.fused=true")
    cli(*command, "run_dir=unfused")
    assert_same_weights("run", "unfused", within=1e-4)


def test_float64_weights_are_not_rounded_on_loading(cli):
    last, double = "run/checkpoints/last.ckpt", "trainer.precision=64-true"
    cli("train", double)
    assert f'"loss": {summary()["val"]["loss"]}' in cli("evaluate", last, "--json").out
    cli("train", double, f"init_from={last}", "optimizer.lr=0", "run_dir=next")
    assert_same_weights("next", "run")
    assert checkpoint()["state_dict"]["model.weight"].dtype == torch.float64
