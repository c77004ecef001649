"""With no setting, BatchNorm and a loss over the batch equal a plain loop on any devices."""

from pathlib import Path

import pytest
import torch

import batch_level
from batch_level import CASES, SAMPLES, STEPS, settings
from demo import load_config
from devicesafe.engine.building.parts import build_objective
from devicesafe.engine.training.devices.layout import Layout
from devicesafe.engine.training.loading.batches import TrainingPlans
from devicesafe.engine.training.strategies.lockstep import Lockstep
from devicesafe.engine.training.strategies.sync_batchnorm import synchronise
from recipes import LANGUAGE
from running import ON_CPU, checkpoint, logged, run, summary, target, torchrun, train_many

exhaustive = pytest.mark.exhaustive
DP = ["--virtual-gpus=4", "trainer.strategy=dp"]
FSDP = ["trainer.strategy=fsdp"]
ACCUMULATE = "trainer.accumulate_grad_batches=2"
MAIN = ["batchnorm", "sum", "dice"]
NOT_UNDER_DP = ["checkpointed", "gradient_penalty"]


def assert_equals_a_plain_loop(name, folder="run", passes=1):
    """The loop borrows only the first weights and the order of the samples."""
    config = load_config("configs/default.yaml", settings(name))
    plans = TrainingPlans(config, Layout("single", "cpu", 1, 1), SAMPLES, range(STEPS))
    batches, first = [plan.indices for plan in plans], build_objective(config).state_dict()
    weights, loss = batch_level.train_plainly(name, first, batches, passes)
    found = checkpoint(folder)["state_dict"]
    torch.testing.assert_close(
        found, weights, rtol=0, atol=1e-5, msg=lambda text: f"{name}: {text}"
    )
    if name != "constant_loss":  # which is a mean over pixels, and not over batches
        assert summary(folder)["val"]["loss"] == pytest.approx(loss, abs=1e-5), name


@pytest.mark.parametrize("name", MAIN)
def test_one_process(cli, name):
    assert not cli("train", *settings(name), ON_CPU).err
    assert_equals_a_plain_loop(name)


@pytest.mark.parametrize("name", ["sum", "dice", "sum_and_mean", "dice_in_the_objective"])
@pytest.mark.parametrize("way", [ACCUMULATE, "micro_batch_size=1"])
def test_accumulation(cli, name, way):
    assert not cli("train", *settings(name), ON_CPU, way).err
    assert_equals_a_plain_loop(name)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in MAIN else exhaustive)
        for name in CASES
        if name not in NOT_UNDER_DP
    ],
)
def test_dp(cli, name):
    assert not cli("train", *settings(name), *DP).err
    assert_equals_a_plain_loop(name)


@pytest.mark.parametrize(
    ("ranks", "way"),
    [
        pytest.param(2, [], id="ddp"),
        pytest.param(4, [], id="ddp on four", marks=exhaustive),
        pytest.param(2, FSDP, id="fsdp", marks=exhaustive),
        pytest.param(4, [*FSDP, "trainer.shard=[Block]"], id="fsdp on four", marks=exhaustive),
    ],
)
def test_several_ranks(workdir, ranks, way):
    needs_ddp = ["constant_loss", "gradient_penalty", "other_norms"] if way else []
    names = [name for name in CASES if name not in needs_ddp]
    runs = [[*settings(name), *way, f"run_dir={name}"] for name in names]
    runs.append([*settings("batchnorm"), *way, ACCUMULATE, "run_dir=accumulating"])
    assert "warning:" not in train_many(ranks, runs).stderr
    for name in names:
        assert_equals_a_plain_loop(name, folder=name)
    assert_equals_a_plain_loop("batchnorm", "accumulating", passes=2)


@exhaustive
@pytest.mark.parametrize("way", [[], FSDP], ids=["ddp", "fsdp"])
def test_ranks_on_virtual_gpus(cli, way):
    assert not cli("train", *settings("batchnorm_and_dice"), "--virtual-gpus=2", *way).err
    assert_equals_a_plain_loop("batchnorm_and_dice")


@exhaustive
def test_compiled_ranks(workdir):
    train_many(2, [[*settings("batchnorm"), "trainer.compile=true"]])
    assert_equals_a_plain_loop("batchnorm")


class Alone(Lockstep):
    def meet(self, place, number=0):
        return [number]

    def sum(self, place, value):
        return value


def synchronised(layer):
    synchronise(layer, "norm", lockstep := Alone())
    lockstep.normalises = True
    return layer


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_batchnorm_keeps_only_its_input_for_the_backward_pass(dtype):
    input, saved = torch.randn(8, 3, 16, 16, dtype=dtype, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        output = synchronised(torch.nn.BatchNorm2d(3))(input)
    output.square().sum().backward()
    assert {x.data_ptr() for x in saved if x.numel() > 100} == {input.data_ptr()}
    assert output.dtype == input.grad.dtype == dtype


def test_batchnorm_is_as_exact_as_torchs_far_from_zero():
    input = 1000 + torch.randn(8, 3, 16, 16, generator=torch.Generator().manual_seed(0))

    def gradient(layer, x):
        return torch.autograd.grad(layer(x.requires_grad_()).sin().sum(), x)[0]

    exact = gradient(torch.nn.BatchNorm2d(3).double(), input.double())
    layers = torch.nn.BatchNorm2d(3), synchronised(torch.nn.BatchNorm2d(3))
    torchs, ours = ((gradient(layer, input) - exact).abs().max() for layer in layers)
    assert ours < 2 * torchs


def test_a_mean_beside_a_sum_is_logged_as_a_mean(cli):
    cli("train", *settings("sum"), ACCUMULATE, "trainer.log_every_n_steps=1")
    row = logged()[0]
    assert float(row["train/loss"]) == pytest.approx(float(row["train/mean"]) * 8 * 36 / 100)


def test_sync_batchnorm_can_be_turned_off(cli):
    cli("train", *settings("batchnorm"), *DP, "trainer.sync_batchnorm=false")
    with pytest.raises(AssertionError, match="not close"):
        assert_equals_a_plain_loop("batchnorm")


DIFFERENT_LAYERS = (
    "0 is at the end of its forward pass, but {0} 1 is at the BatchNorm layer `model.4"
)


def test_replicas_that_run_different_layers_are_named(cli):
    model = target("model", "batch_level.SkipsABlock")
    error = cli("train", *settings("batchnorm"), model, *DP, status=2).err
    assert DIFFERENT_LAYERS.format("replica") in error


@exhaustive
@pytest.mark.parametrize("way", [[], FSDP], ids=["ddp", "fsdp"])
def test_ranks_that_run_different_layers_are_named(workdir, way):
    model = target("model", "batch_level.SkipsABlock")
    error = run(torchrun(2, "train", *settings("batchnorm"), model, *way), status=1).stderr
    assert DIFFERENT_LAYERS.format("rank") in error


@exhaustive
def test_ranks_that_run_different_sharded_layers_are_named(workdir):
    way = [*FSDP, "trainer.shard=[Block]", "trainer.sync_batchnorm=false"]
    model = target("model", "batch_level.SkipsABlock")
    error = run(torchrun(2, "train", *settings("batchnorm"), model, *way), status=1).stderr
    assert "rank 1 is at the sharded layer `model.4`" in error


@pytest.mark.parametrize("name", NOT_UNDER_DP)
def test_what_dp_cannot_normalise_is_refused(cli, name):
    assert "trainer.strategy=ddp" in cli("train", *settings(name), *DP, status=2).err


def test_a_last_batch_of_one_vector_is_refused_before_training(cli):
    model = target("model", "unusual.TiedNet")
    assert "drop_last=true" in cli("train", model, status=2).err
    assert not Path("run").exists()
    cli("train", model, "drop_last=true", "trainer.max_steps=6")


def test_a_token_mean_that_cannot_be_joined_is_refused_only_if_it_is_split(cli):
    command = ["train", *LANGUAGE, target("loss", "recipes.UncountedTokenLoss")]
    command.append("trainer.max_steps=2")
    assert "count()" in cli(*command, ACCUMULATE, status=2).err
    assert not Path("run").exists()
    assert not cli(*command).err
    assert not cli(*command, "micro_batch_size=4", "run_dir=fixed").err
