"""An unedited LightningModule trains as under Lightning's own Trainer, on any devices."""

import csv
import json
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger

import colleague
from demo import load_model
from running import (
    LAST,
    ON_CPU,
    assert_same_weights,
    checkpoint,
    fault,
    logged,
    model_weights,
    python,
    run,
    summary,
    torchrun,
    train_many,
)

exhaustive = pytest.mark.exhaustive
pytestmark = pytest.mark.filterwarnings("ignore")
POINTS = "data={_target_: colleague.Points}"
MODULES = {
    "Classifier": ["model={_target_: colleague.Classifier}", POINTS],
    "Scheduled": ["model={_target_: colleague.Scheduled, width: 6}", POINTS],
    "Weighing": ["model={_target_: colleague.Weighing}", POINTS],
    "Boring": ["model={_target_: colleague.Boring}"],
    "Demo": ["model={_target_: colleague.Demo}"],
}
CLASSIFIER, SCHEDULED = MODULES["Classifier"], MODULES["Scheduled"]
NOISY = ["model.dropout=0.3", "data.order=shuffled"]


@pytest.fixture(autouse=True)
def bare_config(workdir):
    text = "run_dir: run\ntrainer: {max_epochs: 3, log_every_n_steps: 1}\n"
    Path("configs/default.yaml").write_text(text + "checkpoint: {every_n_steps: 2}\n")


def own(name):
    return [f"model={{_target_: colleague.{name}}}", POINTS]


def columns(rows):
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [float(row[name]) for row in rows if row.get(name)] for name in names}


def assert_equals_lightning(name, folder="run"):
    """The weights, and every value that Lightning logs."""
    model = getattr(colleague, name)(*[6] * (name == "Scheduled"))
    options = {"enable_checkpointing": False, "enable_progress_bar": False}
    options |= {"enable_model_summary": False, "num_sanity_val_steps": 0, "log_every_n_steps": 1}
    logger = CSVLogger(f"lightning/{folder}")
    trainer = Trainer(accelerator="cpu", max_epochs=3, logger=logger, **options)
    trainer.fit(model, datamodule=colleague.Points() if POINTS in MODULES[name] else None)
    torch.testing.assert_close(model_weights(folder), model.state_dict(), rtol=0, atol=1e-5)
    if POINTS in MODULES[name]:
        with Path(logger.log_dir, "metrics.csv").open() as file:
            theirs, ours = columns(list(csv.DictReader(file))), columns(logged(folder))
        assert len(theirs) > 7
        for key in theirs.keys() - {"step", "epoch"}:
            assert ours[key] == pytest.approx(theirs[key], abs=1e-5), key


@pytest.mark.parametrize("name", MODULES)
def test_one_process_equals_lightnings_trainer(cli, name):
    printed = cli("train", *MODULES[name], ON_CPU)
    assert_equals_lightning(name)
    assert ("warning: " in printed.err) == (name == "Boring")  # which gives no validation loss


@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp", marks=exhaustive)])
def test_two_processes_equal_it_too_and_resume_exactly(strategy):
    runs = [[*settings, f"run_dir={name}"] for name, settings in MODULES.items()]
    for name in ("Classifier", "Scheduled"):
        noisy = [*MODULES[name], *NOISY]
        stop = fault("SIGTERM", 9, rank=1).replace("}", f", marker: struck{name}}}")
        runs += [[*noisy, f"run_dir=whole{name}"]] + [[*noisy, f"run_dir=cut{name}", stop]] * 2
    printed = train_many(2, [[*each, f"trainer.strategy={strategy}"] for each in runs])
    assert printed.stdout.count("Continuing from step 9") == 2
    for name in MODULES:
        assert_equals_lightning(name, name)
    for name in ("Classifier", "Scheduled"):
        assert_same_weights(f"cut{name}", f"whole{name}")
        assert logged(f"cut{name}") == logged(f"whole{name}")


@pytest.mark.parametrize("name", ["Scheduled", "Weighing"])
def test_accumulation_equals_it_too(cli, name):
    cli("train", *MODULES[name], ON_CPU, "trainer.accumulate_grad_batches=4")
    assert_equals_lightning(name)


def test_data_parallel_equals_it_too(cli):
    cli("train", *CLASSIFIER, "--virtual-gpus=2", "trainer.strategy=dp")
    assert_equals_lightning("Classifier")
    refused = cli(
        "train", *SCHEDULED, "--virtual-gpus=2", "trainer.strategy=dp", "--fresh", status=2
    )
    assert "dp's threads" in refused.err


@exhaustive
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("name", ["Classifier", "Scheduled"])
def test_on_virtual_gpus(cli, name, strategy):
    cli("train", *MODULES[name], "--virtual-gpus=2", f"trainer.strategy={strategy}")
    assert_equals_lightning(name)


@exhaustive
@pytest.mark.parametrize("step", [9, 13], ids=["mid", "between"])
def test_a_killed_run_resumes_bit_for_bit(cli, step):
    settings = [*SCHEDULED, *NOISY, ON_CPU]
    cli("train", *settings, "run_dir=whole")
    run(python("train", *settings, fault("SIGKILL", step)), status=-9)
    assert f"Continuing from step {step - 1}" in cli("train", *settings).out
    assert_same_weights("run", "whole")
    assert logged("run") == logged("whole")


@exhaustive
def test_prepare_data_runs_once_and_a_run_continues_on_other_devices(cli):
    run(torchrun(2, "train", *SCHEDULED, fault("SIGKILL", 9)), status=1)
    assert Path("prepared").read_text() == "once\n"
    cli("train", *SCHEDULED, ON_CPU)
    assert_equals_lightning("Scheduled")


@exhaustive
def test_a_module_from_the_package_pytorch_lightning(cli):
    source = Path(colleague.__file__).read_text().replace("lightning.pytorch", "pytorch_lightning")
    Path("twin.py").write_text(source)
    twin = [setting.replace("colleague", "twin") for setting in CLASSIFIER]
    assert run(python("train", *twin, ON_CPU)).stderr == ""
    assert_equals_lightning("Classifier")


def test_a_validation_that_fails_halfway_leaves_nothing_behind(cli):
    cli("train", *SCHEDULED, ON_CPU, "run_dir=whole")
    settings = ["train", *SCHEDULED, ON_CPU, "data._target_=colleague.Damaged"]
    with pytest.raises(OSError, match="damaged"):
        cli(*settings)
    assert "Continuing from step 12" in cli(*settings).out
    assert_same_weights("run", "whole")
    assert logged("run") == logged("whole")


def test_further_sets_get_the_validation_hooks_too(cli):
    sets = {"train": (43, 0), "val": (21, 1), "other_val.night": (9, 2)}
    blocks = [
        f"data.{k}={{_target_: colleague.points, count: {n}, seed: {s}}}"
        for k, (n, s) in sets.items()
    ]
    cli("train", CLASSIFIER[0], *blocks, ON_CPU)
    alone = cli("evaluate", LAST, "--json", "data.val.count=9", "data.val.seed=2").out
    assert (
        summary()["val"]["night/val_f1"]
        == json.loads(alone)["val_f1"]
        != summary()["val"]["val_f1"]
    )


def batches_by_epoch(cli, *settings):
    cli("train", *own("Recording"), ON_CPU, "trainer.max_epochs=2", *settings)
    rows = [list(map(int, line.split())) for line in Path("batches").read_text().splitlines()]
    return [[row[1:] for row in rows if row[0] == epoch] for epoch in (0, 1)]


def flat(batches):
    return sorted(index for batch in batches for index in batch)


def test_the_samplers_meaning_is_kept(cli):
    expected = {"shuffled": range(43), "subset": range(10, 30), "weighted": range(5)}
    for order, indices in expected.items():
        first, second = batches_by_epoch(cli, f"data.order={order}", "--fresh")
        Path("batches").unlink()
        assert first != second
        assert sorted(set(flat(first))) == list(indices)
        assert len(flat(first)) == (24 if order == "weighted" else len(indices))


def test_a_batch_sampler_forms_the_batches(cli):
    first, _ = batches_by_epoch(cli, "data.order=buckets")
    assert first == colleague_buckets()
    assert (
        "batch_size"
        in cli("train", *CLASSIFIER, "data.order=buckets", "batch_size=4", status=2).err
    )
    assert "already finished" in cli("train", "--config=run/config.yaml").out


def colleague_buckets():
    (datamodule := colleague.Points(order="buckets")).setup("fit")
    return datamodule.train_dataloader().batch_sampler


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [(["data.batch_size=20", "data.drop_last=true"], [20, 20]), (["batch_size=30"], [30, 13])],
)
def test_the_batch_size_is_the_loaders_unless_the_config_has_one(cli, settings, sizes):
    assert list(map(len, batches_by_epoch(cli, *settings)[0])) == sizes


def test_what_it_logs_can_be_monitored(cli):
    cli("train", *CLASSIFIER, ON_CPU, "checkpoint.monitor=val_f1")
    assert checkpoint()["monitor_mode"] == "max"
    assert summary()["best"]["val"]["val_f1"] == max(columns(logged())["val_f1"])
    assert summary()["val"]["loss"] == summary()["val"]["val_loss"]
    assert (
        "checkpoint.mode" in cli("train", *CLASSIFIER, "checkpoint.monitor=val_worst", status=2).err
    )
    cli("train", *own("Stopping"), ON_CPU, "run_dir=stopped")
    assert summary("stopped")["steps"] == 12


def test_evaluate_export_and_load_model(cli):
    cli("train", *CLASSIFIER, ON_CPU, "model.lr=0.05")
    assert json.loads(cli("evaluate", LAST, "--json").out) == pytest.approx(summary()["val"])
    scores = json.loads(cli("evaluate", LAST, "--json", "--split=test", "data.batch_size=2").out)
    for _ in range(2):  # it replaces its own file
        cli("export", LAST, "--out=model.ckpt")
    opened = colleague.Classifier.load_from_checkpoint("model.ckpt", "cpu")
    assert opened.hparams.lr == 0.05
    torch.testing.assert_close(opened.state_dict(), load_model(LAST).state_dict(), rtol=0, atol=0)
    trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    (theirs,) = trainer.test(opened, datamodule=colleague.Points(), verbose=False)
    assert scores == pytest.approx({"samples": 10, "loss": theirs["test_loss"], **theirs})
    assert "would be overwritten" in cli("export", LAST, f"--out={LAST}", status=2).err


def test_export_adds_the_arguments_that_the_module_has_not_recorded(cli):
    cli("train", *SCHEDULED, ON_CPU, "trainer.max_epochs=1")
    cli("export", LAST, "--out=model.ckpt")
    assert load_model(LAST).temperature == 0.9
    assert colleague.Scheduled.load_from_checkpoint("model.ckpt").net[0].out_features == 6


@pytest.mark.parametrize(
    "settings",
    [
        ["model={_target_: lightning.pytorch.demos.BoringModel}", "batch_size=16"],
        [
            "model={_target_: lightning.pytorch.demos.DemoModel}",
            "data={_target_: lightning.pytorch.demos.BoringDataModule}",
        ],
        [
            "model={_target_: colleague.Classifier}",
            "data.train={_target_: colleague.points, count: 16, seed: 0}",
        ],
        [
            "model={_target_: mine.Net}",
            "data={_target_: mine.PointsModule}",
            "loss={_target_: torch.nn.MSELoss}",
            "optimizer={_target_: torch.optim.SGD, lr: 0.1}",
        ],
    ],
    ids=["alone", "no validation step", "plain datasets", "plain model"],
)
def test_either_part_works_without_the_other(cli, settings):
    cli("train", *settings, ON_CPU, "trainer.max_epochs=2")
    losses = columns(logged())["train/loss"]
    assert len(losses) == summary()["steps"] > 3
    assert sum(losses[-2:]) < sum(losses[:2])


SPLIT = "trainer.accumulate_grad_batches=2"


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (
            ["model={_target_: lightning.pytorch.demos.boring_classes.ManualOptimBoringModel}"],
            "automatic_optimization",
        ),
        (own("OwnStep"), "OwnStep.optimizer_step"),
        (own("TwoOptimizers"), "one optimizer"),
        (own("Skipping"), "returning None"),
        (own("Saving"), "self.trainer.save_checkpoint"),
        ([*own("WithRunningState"), SPLIT], "`self.spread`"),
        ([*own("NeedingAHook"), SPLIT], "fails in a trial run"),
        ([*own("IgnoringLabels"), SPLIT], "count(batch)"),
        ([*CLASSIFIER, "loss={_target_: torch.nn.L1Loss}"], "loss=null"),
        ([*CLASSIFIER, "optimizer={_target_: torch.optim.Adam}"], "optimizer=null"),
        ([*CLASSIFIER, "data.folds=3"], "unknown argument data.folds"),
        (
            [
                *CLASSIFIER,
                "data={_target_: lightning.pytorch.demos.boring_classes.IterableBoringDataModule}",
            ],
            "one DataLoader",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(cli, settings, reason):
    assert reason in cli("train", *settings, ON_CPU, status=2).err


@exhaustive
def test_a_count_lets_a_mean_over_labels_be_split(cli):
    cli("train", *own("Counting"), ON_CPU, "run_dir=whole")
    cli("train", *own("Counting"), "--virtual-gpus=2", "trainer.strategy=dp")
    assert_same_weights("run", "whole", within=1e-5)


def test_a_logged_value_that_follows_the_split_is_named(cli):
    assert (
        "`perplexity`" in cli("train", *own("WithPerplexity"), ON_CPU, SPLIT, "drop_last=true").err
    )
    assert "warning" not in cli("train", *own("WithPerplexity"), ON_CPU, "--fresh").err


def test_a_schedule_that_follows_the_length_cannot_be_extended(cli):
    cli("train", *own("OneCycle"), ON_CPU)
    assert columns(logged())["rate"][-1] < 1e-5
    printed = cli("train", *own("OneCycle"), ON_CPU, "trainer.max_epochs=4", status=2)
    assert "estimated_stepping_batches" in printed.err


@exhaustive
def test_check_examines_it(cli):
    assert "0 errors" in cli("check", *CLASSIFIER).out
    assert "cuda(0)" in cli("check", *own("OnTheFirstGpu"), "check.skip=[ddp,dtype]", status=1).out


@exhaustive
@pytest.mark.parametrize("name", ["Scheduled", "Boring", "Demo"])
def test_check_finds_nothing_in_a_correct_module(cli, name):
    assert "0 errors" in cli("check", *MODULES[name]).out
