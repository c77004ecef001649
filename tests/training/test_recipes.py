"""Each recipe gives the result of a plain loop, on any devices and through an interruption."""

import functools
import signal
from pathlib import Path

import pytest
import torch

import recipes
from plain_training import train_plainly
from recipes import FIXED_SPLIT, PLAIN, settings
from running import (
    ON_CPU,
    assert_same_weights,
    checkpoint,
    fault,
    logged,
    python,
    run,
    summary,
    torchrun,
    train_many,
)

exhaustive = pytest.mark.exhaustive
ACCUMULATE = "trainer.accumulate_grad_batches=2"
FSDP = "trainer.strategy=fsdp"
DP = ["--virtual-gpus=4", "trainer.strategy=dp"]
DDP_BLOCK = "trainer.strategy={_target_: lightning.pytorch.strategies.DDPStrategy}"
STATIC_GRAPH = [DDP_BLOCK, "trainer.strategy.static_graph=true"]
BF16 = "trainer.precision=bf16-mixed"


def assert_equals_a_plain_loop(name, folder="run"):
    weights, loss = train_plainly(name)
    torch.testing.assert_close(checkpoint(folder)["state_dict"], weights, rtol=0, atol=1e-5)
    assert summary(folder)["val"]["loss"] == pytest.approx(loss, abs=1e-5), name


def supported_under(way, names):
    """The recipes that the strategy accepts with this release of torch."""
    refused = {"ema"} if FSDP in way else set()
    if FSDP in way and torch.__version__ < "2.13":
        refused.add("unused")
    return [name for name in names if name not in refused]


@pytest.mark.parametrize("name", PLAIN)
@pytest.mark.parametrize(
    "way",
    [
        pytest.param([ON_CPU], id="whole"),
        pytest.param([ON_CPU, "trainer.accumulate_grad_batches=8"], id="accumulating"),
        pytest.param([ON_CPU, "micro_batch_size=2"], id="micro-batches"),
        pytest.param([*DP, ACCUMULATE], id="dp"),
    ],
)
def test_one_process_equals_a_plain_loop(cli, name, way):
    assert "warning" not in cli("train", *settings(name), *way).err
    assert_equals_a_plain_loop(name)


@exhaustive
@pytest.mark.parametrize(
    ("ranks", "way"),
    [
        pytest.param(2, [], id="ddp"),
        pytest.param(2, [ACCUMULATE], id="ddp accumulating"),
        pytest.param(2, [FSDP, ACCUMULATE], id="fsdp accumulating"),
        pytest.param(2, [FSDP], id="fsdp"),
        pytest.param(4, [], id="ddp on four"),
        pytest.param(4, [FSDP], id="fsdp on four"),
    ],
)
def test_several_ranks_equal_a_plain_loop(workdir, ranks, way):
    names = supported_under(way, PLAIN)
    train_many(ranks, [[*settings(name), *way, f"run_dir={name}"] for name in names])
    for name in names:
        assert_equals_a_plain_loop(name, folder=name)


@exhaustive
@pytest.mark.parametrize(
    ("ranks", "way"),
    [
        pytest.param(2, [], id="ddp"),
        pytest.param(2, [FSDP], id="fsdp"),
        pytest.param(4, [], id="ddp on four"),
    ],
)
def test_a_fixed_split_agrees_on_any_rank_count(cli, ranks, way):
    names = supported_under(way, FIXED_SPLIT)
    train_many(ranks, [[*settings(name), *way, f"run_dir={name}"] for name in names])
    for name in names:
        assert "warning" not in cli("train", *settings(name), ON_CPU, f"run_dir=one/{name}").err
        assert_same_weights(name, f"one/{name}", within=1e-5)
        assert summary(name)["val"] == pytest.approx(summary(f"one/{name}")["val"], abs=1e-5)


@exhaustive
@pytest.mark.parametrize("name", FIXED_SPLIT)
def test_a_fixed_split_agrees_under_dp(cli, name):
    cli("train", *settings(name), "--virtual-gpus=1", "run_dir=one")
    cli("train", *settings(name), "--virtual-gpus=2", "trainer.strategy=dp")
    assert_same_weights("run", "one", within=1e-5)


@pytest.mark.parametrize("name", PLAIN | FIXED_SPLIT)
@pytest.mark.parametrize("precision", ["32-true", pytest.param("bf16-mixed", marks=exhaustive)])
def test_a_crashed_run_resumes_bit_for_bit(cli, name, precision):
    command = ["train", *settings(name), ON_CPU, f"trainer.precision={precision}"]
    cli(*command, "run_dir=whole")
    with pytest.raises(ZeroDivisionError):
        cli(*command, fault("raise", 9))
    assert "Continuing from step 5" in cli(*command).out
    assert_same_weights("run", "whole")
    assert logged("run") == logged("whole")


@pytest.mark.parametrize(
    "way",
    [
        pytest.param([], id="ddp"),
        pytest.param([BF16], id="ddp in bf16"),
        pytest.param([FSDP, BF16], id="fsdp in bf16"),
    ],
)
@exhaustive
def test_two_stopped_ranks_resume_bit_for_bit(workdir, way):
    names, runs = supported_under(way, PLAIN | FIXED_SPLIT), []
    stop = "trainer.callbacks.stop={_target_: mine.Terminate, step: 8}"
    for name in names:
        runs.append([*settings(name), *way, f"run_dir=whole/{name}"])
        runs.append([*settings(name), *way, f"run_dir={name}", stop])
        runs.append([*settings(name), *way, f"run_dir={name}"])
    assert train_many(2, runs).stdout.count("Continuing from step 8") == len(names)
    for name in names:
        assert_same_weights(name, f"whole/{name}")


@exhaustive
@pytest.mark.parametrize("name", PLAIN | FIXED_SPLIT)
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_killed_run_resumes_bit_for_bit(workdir, name, ranks):
    def command(*extra):
        arguments = ["train", *settings(name), *extra]
        return torchrun(2, *arguments) if ranks == 2 else python(*arguments, ON_CPU)

    run(command("run_dir=whole"))
    run(command(fault("SIGKILL", 9)), status=1 if ranks == 2 else -signal.SIGKILL)
    assert "Continuing from step 5" in run(command()).stdout
    assert_same_weights("run", "whole")


@exhaustive
def test_the_gan_rehearses_under_ddp_on_virtual_gpus(cli):
    cli("train", *settings("gan"), "--virtual-gpus=2", "trainer.strategy=ddp")
    assert_equals_a_plain_loop("gan")
    assert {"train/critic/loss", "train/fooling", "lr/critic"} <= logged()[0].keys()
    assert checkpoint()["global_step"] == 14


@exhaustive
@pytest.mark.parametrize(
    "name",
    [
        "gan",
        "tokens",
        "contrastive",
    ],
)
def test_float16_with_a_gradient_scaler(cli, monkeypatch, name):
    command = ["train", *settings(name), *DP, "trainer.precision=16-mixed"]
    cli(*command, "run_dir=whole")
    cli(*command, fault("SIGTERM", 8), status=143)
    cli(*command)
    assert_same_weights("run", "whole")

    # The default scale overflows at first, which skips steps that the plain loop takes.
    small_scale = functools.partialmethod(torch.amp.GradScaler.__init__, init_scale=256.0)
    monkeypatch.setattr(torch.amp.GradScaler, "__init__", small_scale)
    cli(*command, "run_dir=no_overflow")
    assert summary("no_overflow")["val"]["loss"] == pytest.approx(train_plainly(name)[1], rel=0.01)


@exhaustive
def test_unusual_parts_agree_on_one_rank_and_two(cli):
    cases = {
        "sparse": ["model={_target_: unusual.SparseTable}"],
        "constant": ["loss={_target_: unusual.ConstantWithoutPositives}", ACCUMULATE],
        "cache": ["model={_target_: unusual.GrowingCache}", "micro_batch_size=2", FSDP],
        "noisy": ["optimizer={_target_: unusual.NoisySGD, lr: 0.05}", "micro_batch_size=2"],
    }
    train_many(2, [[*case, f"run_dir={name}"] for name, case in cases.items()])
    for name, case in cases.items():
        cli("train", *case, ON_CPU, "trainer.strategy=single", f"run_dir=one/{name}")
        assert_same_weights(name, f"one/{name}", within=1e-5)


def test_a_modules_own_train_method_is_called_after_validation(cli):
    command = ["train", "model={_target_: unusual.MergesInEval}"]
    cli(*command, "run_dir=unvalidated")
    cli(*command, "trainer.val_check_interval=4", fault("SIGTERM", 8), status=143)
    cli(*command, "trainer.val_check_interval=4")
    assert_same_weights("run", "unvalidated", within=1e-5)


@exhaustive
def test_the_options_of_a_ddp_block(workdir):
    ways = {
        "unused": [DDP_BLOCK, "trainer.strategy.gradient_as_bucket_view=true", ACCUMULATE],
        "gan": [DDP_BLOCK, "trainer.strategy.find_unused_parameters=true", ACCUMULATE],
        "groups": STATIC_GRAPH,
    }
    train_many(2, [[*settings(name), *way, f"run_dir={name}"] for name, way in ways.items()])
    for name in ways:
        assert_equals_a_plain_loop(name, folder=name)


@exhaustive
def test_reentrant_checkpointing_works_on_two_ranks(cli):
    cli("train", "model={_target_: recipes.Checkpointed}", ON_CPU, "trainer.devices=2")
    cli("train", recipes.NET, ON_CPU, "run_dir=one")
    assert_same_weights("run", "one", within=1e-5)


def test_a_model_that_returns_its_own_loss_needs_none_in_the_config(cli):
    cli("train", "model={_target_: mine.OwnLoss}", "loss=null", "trainer.accumulate_grad_batches=2")
    cli("train", recipes.NET, "run_dir=one")
    assert_same_weights("run", "one", within=1e-5)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["micro_batch_size=3"], "must be a multiple of micro_batch_size=3"),
        (["micro_batch_size=8", "trainer.devices=2"], "times 2 device(s)"),
        (["micro_batch_size=2", ACCUMULATE], "4 accumulation step(s) follow"),
        (["micro_batch_size=2", "trainer.sync_batchnorm=true"], "Set only one of them"),
        ([FSDP, ON_CPU, recipes.EMA], "EMAWeightAveraging cannot work"),
        (["objective={_target_: torch.nn.Sequential}"], "subclass of demo.objective.Objective"),
        (["optimizers.mian={_target_: torch.optim.SGD}"], "Did you mean main?"),
        (["objective={_target_: mistakes.WithoutPhase}"], "must take (input, target, phase"),
        (
            [*PLAIN["contrastive"][1:], "objective={_target_: mistakes.WithPrototypes}"],
            "Keep other tensors, such as prototypes, in the loss module",
        ),
        (["data.collate={_target_: mine.Points, count: 1}"], "must build a callable"),
        ([*PLAIN["gan"], *STATIC_GRAPH], "static_graph does not work with several phases"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_combination_that_cannot_work_is_refused(cli, arguments, reason):
    assert reason in cli("train", *arguments, status=2).err
    assert not Path("run").exists()


def test_inputs_may_be_strings_alone(cli):
    words = [f"data.{split}={{_target_: unusual.Words, count: 9}}" for split in ("train", "val")]
    words += ["model={_target_: unusual.CountsLetters, in_features: 1, out_features: 1}"]
    cli("train", *words, ON_CPU, "run_dir=one")
    cli("train", *words, "--virtual-gpus=4", "trainer.strategy=dp")
    assert_same_weights("run", "one", within=1e-5)
