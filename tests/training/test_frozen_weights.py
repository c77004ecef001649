"""`checkpoint.frozen_weights=false` keeps checkpoints small, and loses nothing."""

from pathlib import Path

import pytest
import torch

from demo import load_model
from running import HARD, LAST, ON_CPU, checkpoint, fault, logged, model_weights, target, train_many

FULL = [*HARD, target("model", "paper.Adapted"), "trainer.max_steps=12"]
FULL.remove(HARD[0])
SLIM = [*FULL, "checkpoint.frozen_weights=false"]
EMA = target("trainer.callbacks.ema", "lightning.pytorch.callbacks.EMAWeightAveraging")


@pytest.fixture(autouse=True)
def base(workdir):
    Path("base").write_text("0")


def assert_loads_as(full, slim=LAST, within=0):
    weights = load_model(slim).state_dict()
    torch.testing.assert_close(weights, model_weights(full), rtol=0, atol=within, check_dtype=False)


@pytest.mark.parametrize("setting", ["seed=0", "trainer.precision=bf16-true", EMA])
def test_a_small_checkpoint_resumes_and_loads_as_a_full_one(cli, setting):
    cli("train", *FULL, ON_CPU, setting, "run_dir=full")
    cli("train", *SLIM, ON_CPU, setting, fault("SIGTERM", 7), status=143)
    cli("train", *SLIM, ON_CPU, setting)
    assert Path(LAST).stat().st_size < 0.1 * Path("full/checkpoints/last.ckpt").stat().st_size
    assert_loads_as("full")
    assert cli("evaluate", LAST).out == cli("evaluate", "full/checkpoints/last.ckpt").out


def test_another_base_is_refused(cli):
    cli("train", *SLIM, ON_CPU, fault("SIGTERM", 7), status=143)
    Path("base").write_text("1")
    commands = [["train", *SLIM], ["evaluate", LAST], ["export", LAST, "--out=a.pt2"]]
    for command in [*commands, ["train", *FULL, f"init_from={LAST}", "run_dir=new"]]:
        assert "base.0.weight is now built with other values" in cli(*command, status=2).err


def test_a_frozen_weight_that_changes_stays_in(cli):
    nudge = target("trainer.callbacks.nudge", "paper.Nudge")
    cli("train", *FULL, ON_CPU, nudge, "run_dir=full")
    cli("train", *SLIM, ON_CPU, nudge)
    assert [name for name in model_weights() if "base" in name] == ["base.0.bias"]
    assert_loads_as("full")

    Path("base").write_text("1")  # so that only init_from has the base
    cli("train", *SLIM, ON_CPU, "init_from=full/checkpoints/last.ckpt", "run_dir=tuned")
    assert checkpoint("tuned")["frozen"] == {}


@pytest.mark.exhaustive
def test_on_two_ranks_with_a_callback_that_runs_the_network(cli):
    sample = target("trainer.callbacks.sample", "paper.Sample")
    cli("train", *FULL, ON_CPU, sample, "run_dir=full")
    ways = {"ddp": "[]", "fsdp": "[]", "layers": "[Linear]"}
    runs = []
    for name, layers in ways.items():
        stop = fault("SIGTERM", 7).replace("}", f", marker: struck{name}}}")
        strategy = f"trainer.strategy={'ddp' if name == 'ddp' else 'fsdp'}"
        runs += [[*SLIM, sample, stop, strategy, f"trainer.shard={layers}", f"run_dir={name}"]] * 2
    train_many(2, runs)
    for name in ways:
        assert len(checkpoint(name)["frozen"]) == 4
        assert_loads_as("full", f"{name}/checkpoints/last.ckpt", within=1e-4)
        assert float(logged(name)[-1]["sample"]) == pytest.approx(
            float(logged("full")[-1]["sample"])
        )
