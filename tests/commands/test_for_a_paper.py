"""Sampling weights, further validation sets, folds, and means over runs."""

import itertools
import json
import shutil
import statistics
import sys
from pathlib import Path

import pytest

from devicesafe.engine.building.data_report import prepare_data
from devicesafe.engine.config import load_config
from devicesafe.engine.config.defaults import with_defaults
from devicesafe.engine.training.randomness.global_state import restoring_global_state
from image_files import flat, save
from image_folders import train, write_images
from rendering import DEMO, project
from running import (
    LAST,
    ON_CPU,
    assert_same_weights,
    checkpoint,
    fault,
    logged,
    run,
    summary,
    target,
)

NUMBERED = [target("data.train", "paper.Numbered"), target("trainer.callbacks.seen", "paper.Seen")]
BY_CLASS = target("data.weights", "paper.by_class")
FOLDS = [*NUMBERED, "data.val=null", "data.folds=5", "trainer.max_steps=4", ON_CPU]
NIGHT = target("data.other_val.night", "paper.Numbered", "count: 9, shift: 3.0")


def seen(file):
    rows = map(str.split, Path(file).read_text().splitlines())
    return [(int(index), noise) for index, noise in rows]


def test_weights_balance_the_classes_and_each_draw_has_its_own_augmentation(cli):
    cli("train", *NUMBERED, BY_CLASS, ON_CPU, "trainer.max_steps=100")
    draws = seen("run/trained")
    assert len(draws) == 800
    assert statistics.mean(index % 10 == 0 for index, _ in draws) == pytest.approx(0.5, abs=0.06)
    assert len(set(draws)) == 800


@pytest.mark.exhaustive
def test_weighted_draws_survive_a_stop_and_other_devices(cli):
    settings = ["train", NUMBERED[0], BY_CLASS]
    cli(*settings, ON_CPU, "run_dir=whole")
    cli(*settings, ON_CPU, "workers=2", fault("SIGTERM", 7), status=143)
    cli(*settings, "--virtual-gpus=4", "trainer.strategy=dp")
    assert_same_weights("run", "whole", within=1e-6)


def test_weights_are_for_the_folds_that_train(cli):
    cli("train", *FOLDS, BY_CLASS, "data.fold=1", "trainer.max_steps=100")
    trained, validated = ({n for n, _ in seen(f"run/{file}")} for file in ("trained", "validated"))
    assert trained == set(range(40)) - validated
    rare = statistics.mean(index % 10 == 0 for index, _ in seen("run/trained"))
    assert rare == pytest.approx(0.5, abs=0.06)


def test_further_sets_are_scored_and_can_be_monitored(cli):
    stop = target(
        "trainer.callbacks.stop", "lightning.pytorch.callbacks.EarlyStopping", "monitor: night/loss"
    )
    metric = target("metrics.mae", "torchmetrics.MeanAbsoluteError")
    cli("train", NIGHT, "data.other_val.few.count=3", metric, stop, "checkpoint.monitor=night/mae")
    scores = summary()["val"]
    assert [scores[f"{name}samples"] for name in ("", "night/", "few/")] == [7, 9, 3]
    assert checkpoint()["best"] == scores["night/mae"] == float(logged()[-1]["night/mae"])
    assert json.loads(cli("evaluate", LAST, "--json").out) == scores
    alone = json.loads(cli("evaluate", LAST, "--json", NIGHT.replace("other_val.night", "val")).out)
    assert (alone["loss"], alone["mae"]) == (scores["night/loss"], scores["night/mae"])
    assert "night/mae" in cli("runs", ".").out


def test_a_further_sets_files_are_left_out_of_training(cli):
    for root, numbers in {"train": [0, 1, 2], "val": [3], "night": [2]}.items():
        write_images(root, numbers)
    roots = ["data.train.root=train", "data.val.root=val", "data.other_val.night.root=night"]
    assert "Left out of training: 1 image" in train(cli, "denoise", *roots).out
    assert summary()["baseline"]["night/psnr"] == pytest.approx(20, abs=0.3)


def test_each_sample_is_validated_in_exactly_one_fold(cli):
    folds = []
    for fold in range(5):
        cli("train", *FOLDS, f"data.fold={fold}", f"seed={fold}", f"run_dir={fold}")
        trained, validated = ([n for n, _ in seen(f"{fold}/{f}")] for f in ("trained", "validated"))
        assert sorted(trained + validated) == list(range(40))
        folds += validated
    assert sorted(folds) == list(range(40))
    assert (
        json.loads(cli("evaluate", "3/checkpoints/last.ckpt", "--json").out) == summary("3")["val"]
    )


@pytest.mark.parametrize(("task", "clips"), [("denoise", 1), ("frames", 1), ("frames", 4)])
def test_folds_of_files_keep_copies_and_clips_together(workdir, task, clips):
    for number in range(24):
        save(f"all/{number % clips}/{number}.png", flat(number))
    if task == "denoise":
        shutil.copy("all/0/5.png", "all/0/copy.png")
    folds = []
    for fold in range(3):
        settings = ["data.train.root=all", "data.folds=3", f"data.fold={fold}"]
        config = load_config(DEMO, project(task) / "configs/default.yaml", settings)
        with restoring_global_state():
            _, train_set, sets, _ = prepare_data(with_defaults(config), rank=1)
        trained, validated = train_set.dataset.list_images(), sets["val"].dataset.list_images()
        assert sorted(trained + validated) == sorted(map(str, Path("all").glob("*/*")))
        if clips > 1:
            assert not {Path(f).parent for f in trained} & {Path(f).parent for f in validated}
        folds += validated
    assert sorted(folds) == sorted(map(str, Path("all").glob("*/*")))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ([target("data.weights", "paper.given", "weights: [1, 2]")], "each of the 41"),
        ([target("data.weights", "paper.given", f"weights: {[1] * 40 + [-1]}")], "0 or more"),
        (["data.folds=3", "data.fold=3"], "has 0 to 2"),
        (["data.fold=1"], "set data.folds"),
        (["data.folds=3", "data.val_share=0.2"], "only one"),
        (["data.folds=3"], "data.val=null"),
        (["data.folds=50", "data.val=null"], "as many samples"),
        (["data.other_val.val.count=3"], "plain name"),
        ([NIGHT, "checkpoint.monitor=day/loss"], "not a validation metric"),
    ],
)
def test_a_mistake_is_refused(cli, settings, reason):
    assert reason in cli("train", *settings, ON_CPU, status=2).err


def groups(cli, over):
    return json.loads(cli("runs", "--json", f"--over={over}").out)["groups"]


def test_runs_gives_a_mean_and_a_spread(cli):
    losses = {}
    for rate, seed, fold in itertools.product((0.001, 0.1), (0, 1), (0, 1)):
        folder = f"runs/{rate}-{seed}-{fold}"
        settings = [f"optimizer.lr={rate}", f"seed={seed}", f"data.fold={fold}", f"workers={fold}"]
        cli("train", *FOLDS, *settings, f"run_dir={folder}")
        losses.setdefault(rate, []).append(summary(folder)["best"]["val"]["loss"])
    cli("train", *FOLDS, *settings, f"run_dir={folder}", "--fresh")
    cli("train", *FOLDS, "seed=7", fault("SIGTERM", 2), "run_dir=runs/unfinished", status=143)

    best, worst = groups(cli, "seed,data.fold")
    assert [group["settings"]["optimizer.lr"] for group in (best, worst)] == [0.1, 0.001]
    assert best["count"] == worst["count"] == 4
    assert best["mean"]["loss"] == pytest.approx(statistics.mean(losses[0.1]))
    assert best["std"]["loss"] == pytest.approx(statistics.stdev(losses[0.1]))
    assert [group["count"] for group in groups(cli, "seed")] == [2] * 4
    table = cli("runs", "--over", "seed,data.fold").out
    assert f"{best['mean']['loss']:.5g} +/- {best['std']['loss']:.2g}" in table
    assert "Left out: 2 " in table
    assert "Did you mean seed?" in cli("runs", "--over=sead", status=2).err


@pytest.mark.exhaustive
def test_five_folds_by_three_seeds_is_one_sweep(cli):
    cli("sweep", *FOLDS, "data.fold=0,1,2,3,4", "seed=0,1,2", "run_dir=runs")
    (group,) = groups(cli, "seed,data.fold")
    assert (group["count"], group["mean"]["samples"]) == (15, 8)
    for seed in range(3):
        files = Path("runs").glob(f"*seed={seed}*/validated")
        assert sorted(index for file in files for index, _ in seen(file)) == list(range(40))


@pytest.mark.exhaustive
def test_a_notebooks_class_on_two_processes_gets_a_plain_message(workdir):
    cell = """
import torch
from demo import load_config, train
class Net(torch.nn.Linear): pass
settings = ["model._target_=__main__.Net", "model.in_features=4", "model.out_features=1"]
settings += ["trainer.devices=2", "trainer.accelerator=cpu"]
train(load_config("configs/default.yaml", settings))
"""
    assert "__main__.Net is defined in a notebook" in run([sys.executable, "-c", cell], 1).stderr
