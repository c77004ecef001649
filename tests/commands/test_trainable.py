"""Which layers train, and in which mode."""

from pathlib import Path

import pytest
import torch

from demo import load_config
from devicesafe.engine.building.parts import build_objective
from running import checkpoint, model_weights, target

SHORT = ["trainer.max_steps=3", "drop_last=true"]
PERCEPTUAL = target("loss", "pretrained.Perceptual")


def changed_in_the_loss(*settings):
    first = build_objective(load_config("configs/default.yaml", settings)).loss.state_dict()
    last = checkpoint()["state_dict"]
    return {name for name in first if not torch.equal(first[name], last[f"loss.{name}"])}


@pytest.mark.parametrize(
    "loss",
    [
        PERCEPTUAL,
        "loss={_target_: demo.losses.WeightedSum, terms: {p: {_target_: pretrained.Perceptual}}}",
    ],
)
def test_layers_in_a_loss_are_refused_with_both_remedies(cli, loss):
    error = cli("train", loss, status=2).err
    assert "features.0`" in error
    assert "train_loss_layers=false" in error
    assert "train_loss_layers=true" in error
    assert not Path("run").exists()


def test_frozen_layers_stay_as_they_are_and_the_losss_own_parameter_trains(cli):
    assert not cli("train", PERCEPTUAL, "train_loss_layers=false", *SHORT).err
    assert changed_in_the_loss(PERCEPTUAL) == {"scale"}


def test_layers_that_are_frozen_in_code_need_no_setting(cli):
    assert not cli("train", PERCEPTUAL, "loss.frozen=true", *SHORT).err
    assert "features.0.weight" not in changed_in_the_loss(PERCEPTUAL)


@pytest.mark.parametrize(
    "said",
    [
        "train_loss_layers=true",
        target("objective", "pretrained.ListsTheFeatures"),
        "param_groups={loss.features.*: {lr: 0.01}}",
    ],
)
def test_layers_in_a_loss_train_if_the_user_has_said_so(cli, said):
    assert not cli("train", PERCEPTUAL, said, *SHORT).err
    assert "features.0.weight" in changed_in_the_loss(PERCEPTUAL)


@pytest.mark.parametrize("name", ["in_eval_mode", "with_a_backbone_in_eval_mode"])
def test_a_network_in_eval_mode_trains_in_training_mode(cli, name):
    cli("train", target("model", "pretrained.Net"), *SHORT, "run_dir=in_training_mode")
    assert not cli("train", target("model", f"pretrained.{name}"), *SHORT).err
    expected = checkpoint("in_training_mode")["state_dict"]
    torch.testing.assert_close(list(model_weights().values()), list(expected.values()))


@pytest.mark.parametrize("wholly", [False, True])
def test_a_single_frozen_layer_keeps_its_mode(cli, wholly):
    model = target("model", "pretrained.with_a_frozen_layer", f"wholly_in_eval_mode: {wholly}")
    cli("train", model, *SHORT, "trainer.val_check_interval=1")
    assert model_weights()["1.num_batches_tracked"] == 0


def test_a_training_step_is_never_ignored(cli):
    error = cli("train", target("model", "pretrained.WithAStep"), status=2).err
    assert "WithAStep.training_step and its other hooks take the place of loss" in error
    objective = target("objective", "demo.objective.Objective")
    error = cli("train", target("model", "pretrained.WithAStep"), objective, status=2).err
    assert "WithAStep.training_step would be ignored" in error
    cli("train", target("model", "pretrained.WithoutAStep"), *SHORT)
