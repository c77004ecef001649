"""Loss terms and metrics give the right numbers, however they are named and split."""

import json

import pytest
import torch
from torchmetrics.functional import auroc, pearson_corrcoef, spearman_corrcoef

import mine
from recipes import NET
from running import LAST, ON_CPU, checkpoint, fault, logged, summary

ODD = ["loss={_target_: unusual.OddTerms}", "metrics.mae={_target_: unusual.float_metric}"]


def predictions(count):
    weight, bias = checkpoint()["state_dict"].values()
    x, y = torch.utils.data.default_collate(list(mine.Points(count)))
    return x @ weight.T + bias, y


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_terms_are_summed_by_name(cli, devices):
    way = [ON_CPU, f"trainer.devices={devices}", "val_batch_size=1", "trainer.timeout=30"]
    cli("train", *ODD, *way)
    prediction, target = predictions(7)
    expected = {
        "samples": 7,
        "loss": (prediction - target).square().mean().item(),
        "positive": target[target > 0].mean().item(),
        "loss_samples": 2,
        "loss_mae": 3,
        "two\nlines": 4,
        "mae": (prediction - target).abs().mean().item(),
    }
    assert summary()["val"] == pytest.approx(expected, rel=1e-5)


def test_a_newline_in_a_terms_name_survives_a_resume(cli):
    cli("train", *ODD, fault("SIGTERM", 12), status=143)
    cli("train", *ODD)
    assert [row["train/two\nlines"] for row in logged()] == ["4.0"] * 3


@pytest.mark.parametrize("count", [2, 10])
@pytest.mark.exhaustive
def test_metrics_that_keep_lists_when_ranks_have_unequal_samples_or_none(cli, count):
    cli("train", "trainer.max_steps=3")
    metrics = [
        "metrics.auroc={_target_: unusual.AUROCOfTheSign}",
        "metrics.spearman={_target_: torchmetrics.SpearmanCorrCoef}",
        "metrics.all={_target_: torchmetrics.MetricCollection}",
        "metrics.all.metrics.pearson={_target_: torchmetrics.PearsonCorrCoef}",
        "metrics.all.metrics.mse={_target_: torchmetrics.MeanSquaredError}",
        "metrics.all.metrics.rmse={_target_: torchmetrics.MeanSquaredError, squared: false}",
    ]
    three = [ON_CPU, "trainer.devices=3", f"data.val.count={count}", "trainer.timeout=30"]
    scores = json.loads(cli("evaluate", LAST, "--json", *metrics, *three).out)
    prediction, target = (part[:, 0] for part in predictions(count))
    expected = {
        "auroc": auroc(prediction.sigmoid(), target > 0, "binary"),
        "spearman": spearman_corrcoef(prediction, target),
        "all_rmse": (prediction - target).square().mean().sqrt(),
    }
    if count > 2:  # torchmetrics gives NaN for batches of one sample
        expected["all_pearson"] = pearson_corrcoef(prediction, target)
    for name, value in expected.items():
        assert scores[name] == pytest.approx(value.item(), rel=1e-5), name


def test_best_follows_the_direction_of_a_collections_member(cli):
    members = (
        "{r2: {_target_: torchmetrics.R2Score}, mse: {_target_: torchmetrics.MeanSquaredError}}"
    )
    collection = f"metrics.all={{_target_: torchmetrics.MetricCollection, metrics: {members}}}"
    short = ["trainer.max_steps=4", "trainer.val_check_interval=1"]
    for name in ("all_r2", "all_mse"):
        cli("train", collection, f"checkpoint.monitor={name}", *short, f"run_dir={name}")
        assert checkpoint(name, "best")["global_step"] == 4


@pytest.mark.parametrize(
    "settings",
    [
        ["metrics.hits._target_=unusual.hit_rate", "checkpoint.monitor=hits"],
        ["loss={_target_: unusual.LogsItsHitRate}", "checkpoint.monitor=val/hits"],
    ],
    ids=["metric", "term"],
)
def test_a_monitored_score_without_a_direction_is_refused(cli, settings):
    assert "Set checkpoint.mode to min or max" in cli("train", *settings, status=2).err
    cli("train", *settings, "checkpoint.mode=max", "trainer.val_check_interval=1")
    assert -checkpoint(name="best")["best"] == max(float(row["val/hits"]) for row in logged())


def test_a_metric_cannot_change_its_direction_in_mid_run(cli, monkeypatch):
    settings = ["metrics.l1._target_=torch.nn.L1Loss", "checkpoint.monitor=l1"]
    assert not cli("train", *settings, "trainer.max_steps=2").err
    monkeypatch.setattr(torch.nn.L1Loss, "higher_is_better", True, raising=False)
    assert "kept the min of l1" in cli("train", *settings, status=2).err


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_metrics_get_float32_and_the_unrounded_targets(cli, precision):
    metrics = [f"metrics.{name}._target_=unusual.{name}" for name in ("bits", "mean_target")]
    cli("train", *metrics, f"trainer.precision={precision}", "trainer.max_steps=1", ON_CPU)
    _, target = torch.utils.data.default_collate(list(mine.Points(7)))
    assert summary()["val"]["bits"] == 32
    assert summary()["val"]["mean_target"] == pytest.approx(target.mean().item(), rel=1e-6)


@pytest.mark.parametrize(
    "way",
    [
        pytest.param(["--virtual-gpus=4", "trainer.strategy=dp"], id="dp"),
        pytest.param(["--virtual-gpus=3"], id="ddp", marks=pytest.mark.exhaustive),
    ],
)
def test_validations_noise_does_not_depend_on_the_devices(cli, way):
    noisy = ["objective={_target_: unusual.Diffusion}", "data.val.count=45", "batch_size=24"]
    cli("train", *noisy, "trainer.max_steps=1", "--virtual-gpus=1")
    scores = json.loads(cli("evaluate", LAST, "--json", *way).out)
    assert scores == pytest.approx(summary()["val"], rel=1e-6)


def test_evaluate_scores_a_summed_loss_as_training_did(cli):
    cli("train", "loss.reduction=sum", "optimizer.lr=1e-3", "batch_size=16", "data.val.count=16")
    prediction, target = predictions(16)
    expected = {"samples": 16, "loss": (prediction - target).square().sum().item()}
    assert summary()["val"] == pytest.approx(expected)
    assert json.loads(cli("evaluate", LAST, "--json").out) == pytest.approx(expected)


def test_a_term_of_the_loss_can_pick_the_best_checkpoint(cli):
    terms = "{l1: {_target_: torch.nn.L1Loss}, l2: {_target_: torch.nn.MSELoss}}"
    loss = f"loss={{_target_: demo.losses.WeightedSum, terms: {terms}}}"
    assert "write val/l1" in cli("train", loss, "checkpoint.monitor=l1", status=2).err
    cli("train", loss, "checkpoint.monitor=val/l1", "trainer.max_steps=2")
    assert checkpoint(name="best")["best"] == summary()["val"]["l1"]


def test_a_gradient_penalty_scores_the_same_in_evaluate(cli):
    cli("train", NET, "objective={_target_: unusual.GradientPenalty}")
    assert json.loads(cli("evaluate", LAST, "--json").out) == summary()["val"]


def test_the_test_split(cli):
    cli("train", "trainer.max_steps=5")
    assert "no data.test" in cli("evaluate", LAST, "--split=test", status=2).err
    assert "Continuing" in cli("train", "data.test={_target_: mine.Points, count: 13}").out
    prediction, target = predictions(13)
    expected = {"samples": 13, "loss": (prediction - target).square().mean().item()}
    scores = json.loads(cli("evaluate", LAST, "--split=test", "--json").out)
    assert scores == pytest.approx(expected)
