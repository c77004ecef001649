"""A stream trains as in a plain loop, on any devices and workers, through any interruption."""

import itertools
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import streams
from demo import load_config
from devicesafe.engine import InputError
from devicesafe.engine.building.datasets import build_dataset
from devicesafe.engine.building.parts import build_objective
from devicesafe.engine.training.loading import streams as reading
from devicesafe.engine.training.loading.order import LARGEST_STORED_ORDER, Order, _permute
from devicesafe.engine.training.randomness.global_state import restoring_global_state
from devicesafe.engine.training.randomness.seeding import seeds
from running import (
    LAST,
    ON_CPU,
    assert_same_weights,
    fault,
    logged,
    model_weights,
    run,
    summary,
    target,
    torchrun,
    train_many,
)

exhaustive = pytest.mark.exhaustive
STEPS = "trainer.max_steps=15"  # two and a half passes, each of which ends on five samples


def stream(name, arguments="", key="data.train"):
    return target(key, f"streams.{name}", arguments)


def assert_equals_a_plain_loop(dataset, folder="run"):
    model = build_objective(load_config("configs/default.yaml")).model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    passes = (DataLoader(dataset, batch_size=8) for _ in itertools.count())
    for x, y in itertools.islice(itertools.chain.from_iterable(passes), 15):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
    torch.testing.assert_close(model_weights(folder), model.state_dict(), rtol=0, atol=1e-6)


def notes(file):
    return [tuple(map(int, line.split())) for line in Path(file).read_text().splitlines()]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Plain", [ON_CPU]),
        ("Carrying", [ON_CPU, "workers=2"]),
        ("SelfSplitting", [ON_CPU, "workers=2"]),
        ("Resumable", ["--virtual-gpus=4", "trainer.strategy=dp"]),
    ],
)
def test_one_process_equals_a_plain_loop(cli, name, settings):
    cli("train", stream(name), STEPS, *settings)
    assert_equals_a_plain_loop(getattr(streams, name)())


@exhaustive
def test_on_two_virtual_gpus(cli):
    cli(
        "train", stream("SelfSplitting"), stream("Plain", key="data.val"), STEPS, "--virtual-gpus=2"
    )
    assert_equals_a_plain_loop(streams.SelfSplitting())


def test_a_generator_is_built_again_for_each_pass(cli):
    cli("train", stream("generated"), STEPS, ON_CPU)
    assert_equals_a_plain_loop(streams.Plain())


@pytest.mark.parametrize(
    ("ranks", "strategy"),
    [
        (2, "ddp"),
        pytest.param(4, "ddp", marks=exhaustive),
        pytest.param(2, "fsdp", marks=exhaustive),
    ],
)
def test_several_processes_do_too_and_only_one_reads(cli, ranks, strategy):
    runs = {
        "plain": [stream("Plain"), stream("Plain", "count: 21", "data.val"), "workers=2"],
        "splitting": [stream("SelfSplitting", "cache: .reads")],
        "with workers": [stream("SelfSplitting"), "workers=2"],
        "stopped": [stream("Resumable"), fault("SIGTERM", 9)],
    }
    shared = [STEPS, f"trainer.strategy={strategy}"]
    train_many(ranks, [[*each, *shared, f"run_dir={name}"] for name, each in runs.items()])
    assert_equals_a_plain_loop(streams.Plain(), "plain")
    assert_equals_a_plain_loop(streams.SelfSplitting(), "splitting")
    assert_equals_a_plain_loop(streams.SelfSplitting(), "with workers")
    assert len({process for process, _ in notes(".reads")}) == 1

    alone = cli("evaluate", "plain/checkpoints/last.ckpt", ON_CPU).out
    assert alone == f"samples 21, loss {summary('plain')['val']['loss']:.4g}\n"
    printed = cli("train", *runs["stopped"], STEPS, ON_CPU, "workers=1", "run_dir=stopped")
    assert "Continuing from step 9" in printed.out
    assert_equals_a_plain_loop(streams.Resumable(), "stopped")


@exhaustive
@pytest.mark.parametrize("name", ["Resumable", "Plain"])
def test_a_killed_run_continues_on_another_device_count(workdir, name):
    settings = ["train", stream(name), STEPS, "workers=2", fault("SIGKILL", 12)]
    run(torchrun(2, *settings), status=1)
    assert "Continuing from step 10" in run(torchrun(4, *settings)).stdout
    assert_equals_a_plain_loop(getattr(streams, name)())


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("Plain", 9),
        ("Augmenting", 9),
        ("Augmenting", 6),
        ("Buffered", 3),
        ("Sticky", 3),
        ("Carrying", 9),
    ],
)
def test_a_resumed_run_is_exact(cli, name, step):
    settings = ["train", stream(name), STEPS, ON_CPU]
    cli(*settings, "run_dir=whole")
    cli(*settings, fault("SIGTERM", step), status=143)
    warnings = cli(*settings).err
    assert_same_weights("run", "whole")
    assert logged("run") == logged("whole")
    assert ("read again" in warnings) == (name == "Buffered") == bool(warnings)


def test_a_state_dict_spares_reading_again(cli):
    settings = ["train", stream("Resumable", "count: 1000, cache: .reads"), ON_CPU]
    cli(*settings, "trainer.max_steps=100", fault("SIGTERM", 90), status=143)
    Path(".reads").unlink()
    cli(*settings, "trainer.max_steps=100")
    trials = 32
    assert min(index for _, index in notes(".reads")[trials:]) == 89 * 8


def test_epochs_end_where_the_stream_does(cli):
    settings = ["train", stream("Plain"), ON_CPU, "trainer.check_val_every_n_epoch=1"]
    assert "2 epoch(s)" in cli(*settings, "trainer.max_epochs=2").out
    assert [row["step"] for row in logged() if row["val/loss"]] == ["6", "12"]
    cli(*settings, "trainer.max_epochs=3")
    assert summary()["steps"] == 18
    cli(*settings, "trainer.max_epochs=3", "drop_last=true", "--fresh")
    assert summary()["steps"] == 15


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_fails_leaves_a_checkpoint(cli, workers):
    settings = ["train", stream("Breaking"), STEPS, ON_CPU, f"workers={workers}"]
    Path("broken").touch()
    with pytest.raises(OSError, match="a shard is damaged"):
        cli(*settings)
    Path("broken").unlink()
    assert "Continuing from step 3" in cli(*settings).out
    assert_equals_a_plain_loop(streams.Plain())


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ([stream("Plain", "count: 0")], "is empty"),
        ([stream("Plain"), "data.val=null", "data.folds=3"], "data.folds needs a map-style"),
        ([stream("Plain"), target("data.weights", "builtins.list")], "data.weights needs"),
        ([stream("Endless", key="data.val")], "may be endless"),
        (
            [
                stream("Plain"),
                "trainer.max_epochs=2",
                target("scheduler", "demo.schedulers.WarmupCosine", "warmup_steps: 1"),
            ],
            "set trainer.max_steps",
        ),
    ],
)
def test_what_cannot_work_is_refused(cli, monkeypatch, settings, reason):
    monkeypatch.setattr(reading, "MAX_VALIDATION_SAMPLES", 100)
    assert reason in cli("train", *settings, ON_CPU, status=2).err


@pytest.mark.parametrize(
    ("source", "arguments", "name"),
    [
        ("WORLD = 2\ndef rows():\n    yield from range(0, 9, WORLD)", {}, "WORLD"),
        ("def rows(world_size):\n    yield 0", {"world_size": "2"}, "world_size"),
    ],
)
def test_a_split_that_cannot_be_hidden_is_refused(workdir, monkeypatch, source, arguments, name):
    Path(f"by_{name}.py").write_text(source)
    monkeypatch.syspath_prepend(workdir)
    monkeypatch.setenv("WORLD_SIZE", "2")
    config = load_config("configs/default.yaml")
    config.data.train = {"_target_": f"by_{name}.rows", **arguments}
    with restoring_global_state(), pytest.raises(InputError, match=f"split itself by `{name}`"):
        build_dataset(config, "train")


def test_the_start_of_an_endless_stream_validates(cli):
    endless = [stream("Endless"), stream("Endless", key="data.val"), "trainer.limit_val_batches=3"]
    cli("train", *endless, ON_CPU)
    assert summary()["val"]["samples"] == 24


def test_check_and_export_take_a_stream(cli):
    settings = [stream("Plain"), stream("Plain", "count: 5", "data.val")]
    assert "0 errors" in cli("check", *settings, "check.skip=[ddp,data_parallel,dtype]").out
    cli("train", *settings, ON_CPU)
    assert "output differs" in cli("export", LAST, "--out=model.safetensors").out


def test_a_lightning_module_gets_its_epochs_from_a_stream(cli):
    Path("module.yaml").write_text("run_dir: run\ntrainer: {max_epochs: 2}\n")
    settings = [
        "train",
        "--config=module.yaml",
        ON_CPU,
        "model={_target_: colleague.Scheduled, width: 6}",
    ]
    cli(*settings, "data={_target_: colleague.Points}", "run_dir=indexed")
    cli(*settings, "data={_target_: colleague.Streamed}", fault("SIGTERM", 8), status=143)
    cli(*settings, "data={_target_: colleague.Streamed}")
    assert_same_weights("run", "indexed")
    assert summary()["val"] == summary("indexed")["val"]


@exhaustive
def test_a_billion_samples_need_no_stored_order(cli):
    tracemalloc.start()
    try:
        cli("train", target("data.train", "streams.Billion"), ON_CPU, "trainer.max_steps=3")
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("samples", [1, 2, 5, 64, 1000])
def test_the_computed_order_has_each_sample_once(samples):
    orders = [[_permute(n, samples, key) for n in range(samples)] for key in (b"one", b"two")]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(samples))
    assert samples < 64 or orders[0] != orders[1]


def test_a_stored_run_keeps_its_order_at_any_size():
    samples = LARGEST_STORED_ORDER + 1
    released = np.random.default_rng(seeds(0, 0)).permutation(samples)[8:16].tolist()
    assert Order(always_stored=True).batches(samples, 8, 0, 0)(1) == released
    assert Order().batches(samples, 8, 0, 0)(1) != released
