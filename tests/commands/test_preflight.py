"""The preflight: `train` does what an objective needs, or refuses it with a remedy that works."""

from pathlib import Path

import pytest
import torch

import mine
from demo import load_config
from devicesafe.engine.preflight import cautions
from devicesafe.engine.training.loading.samples import Samples
from recipes import CLASS_WEIGHTS, CLASSES, LANGUAGE, PLAIN
from running import ON_CPU, assert_same_weights, fault, target
from split_dependent import OwnGenerators

exhaustive = pytest.mark.exhaustive
SHORT = "trainer.max_steps=7"
MICRO = "micro_batch_size=2"
ACCUMULATE = "trainer.accumulate_grad_batches=2"
DP = ["--virtual-gpus=2", "trainer.strategy=dp"]
TWO_MEANS = (
    "loss={_target_: demo.losses.WeightedSum, terms: "
    f"{{weighted: {CLASS_WEIGHTS}, plain: {{_target_: torch.nn.MultiMarginLoss}}}}}}"
)


def model(name):
    return [target("model", f"split_dependent.{name}")]


NEEDS_NO_SETTING = {
    "contrastive": [target("loss", "recipes.Contrastive", "whole_batch: false")],
    "two kinds of mean": [*CLASSES, TWO_MEANS],
    "ignored label": [*CLASSES, target("loss", "split_dependent.IgnoresARareLabel")],
    "summed tokens": [*LANGUAGE, target("loss", "torch.nn.CrossEntropyLoss", "reduction: sum")],
    "spectral norm": [target("model", "recipes.SpectralNet")],
    "counter": model("Anneals"),
}


@pytest.mark.parametrize("settings", NEEDS_NO_SETTING.values(), ids=NEEDS_NO_SETTING)
def test_two_devices_equal_one_with_no_setting(cli, settings):
    command = ["train", *settings, "trainer.max_steps=5"]
    assert not cli(*command, ON_CPU, "run_dir=one").err
    assert not cli(*command, *DP).err
    assert_same_weights("run", "one", within=1e-5)


NOISE = {
    "dropout": [target("model", "mine.Net", "dropout: 0.1")],
    "functional dropout": model("FunctionalDropout"),
    "hidden by zeros": model("NoiseBeforeZeros"),
    "mixup": [target("data.collate", "split_dependent.Mixup")],
}


@pytest.mark.parametrize("settings", NOISE.values(), ids=NOISE)
def test_noise_is_no_fault(cli, settings):
    assert not cli("train", *settings, ACCUMULATE, "trainer.max_steps=1").err


def test_a_sum_is_found_behind_noise(cli):
    command = ["train", target("objective", "split_dependent.VAE"), "trainer.max_steps=3"]
    cli(*command, "run_dir=one")
    cli(*command, "trainer.accumulate_grad_batches=8")
    assert_same_weights("run", "one", within=0.02)  # another draw; as a mean it would be 0.1 off


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("CentresTheBatch", "but its micro-batches give"),
        ("TracksItsInput", "would update `model.mean` from its own samples"),
    ],
)
def test_what_needs_a_fixed_split_is_refused_on_several_devices(cli, name, named):
    command = ["train", *model(name), "trainer.max_steps=3"]
    error = cli(*command, *DP, status=2).err
    assert named in error
    assert "micro_batch_size" in error
    assert not Path("run").exists()
    assert not cli(*command, ON_CPU, "run_dir=unsplit").err
    assert not cli(*command, MICRO, ON_CPU, "run_dir=one").err
    cli(*command, MICRO, *DP)
    assert_same_weights("run", "one", within=1e-5)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ([target("objective", "mistakes.ForgottenHead")], "`head.weight`, but no phase trains it"),
        (model("RemembersInAList"), "state that no checkpoint holds"),
        ([*model("ClipsItsWeights"), MICRO, *DP], "forward pass changes `model.0.weight`"),
        ([target("metrics.rms", "split_dependent.root_mean_square")], "metric rms is not a mean"),
        ([*PLAIN["contrastive"], "val_batch_size=1"], "gets one sample"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_be_wrong_is_refused(cli, settings, named):
    assert named in cli("train", *settings, status=2).err
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "settings",
    [
        [target("data.train", "split_dependent.OwnGenerators", "count: 41")],
        model("OwnNoise"),
        model("Anneals"),
    ],
    ids=["dataset", "model", "counter"],
)
def test_own_generators_and_counters_resume_exactly(cli, settings):
    assert not cli("train", *settings, SHORT, "run_dir=whole").err
    cli("train", *settings, SHORT, fault("SIGTERM", 3), status=143)
    cli("train", *settings, SHORT, "workers=1")
    assert_same_weights("run", "whole")


def test_own_generators_draw_anew_for_each_sample_and_epoch():
    samples = Samples(OwnGenerators(3))
    first, again, later = (samples.load([0, 0], (0, epoch))[0] for epoch in (0, 0, 1))
    assert torch.equal(first, again)
    assert torch.equal(first[0], first[1])
    assert not torch.equal(first, later)


def test_a_generator_that_cannot_be_reseeded_gets_a_warning(cli):
    fresh = target("data.train", "split_dependent.FreshGenerator", "count: 9")
    assert "no two runs will agree" in cli("train", fresh, "trainer.max_steps=1").err


@pytest.mark.parametrize(("loss", "refused"), [("torch.nn.L1Loss", "none"), ("mine.Net", "split")])
def test_an_untested_loss_is_split_only_if_it_is_known_to_be_a_mean(workdir, loss, refused):
    config = load_config("configs/default.yaml", [target("loss", loss), "train_loss_layers=true"])
    samples = Samples(mine.Points(9))
    (caution,) = cautions.preflight(config, samples, torch.device("cpu"), seconds=0).cautions
    assert (caution.kind, caution.refused) == ("memory", refused)


def test_the_probe_leaves_a_shared_module_alone(cli):
    cli("train", target("model", "unusual.cached_net"), SHORT)
    cli("train", target("model", "mine.Net"), SHORT, "check.skip=[split]", "run_dir=unprobed")
    assert_same_weights("run", "unprobed")


def test_a_frozen_teacher_gets_no_warning(cli):
    assert not cli("train", target("objective", "unusual.FrozenTeacher"), SHORT).err


@exhaustive
def test_two_ranks_are_refused_once(cli):
    error = cli("train", *model("CentresTheBatch"), ON_CPU, "trainer.devices=2", status=2).err
    assert "micro_batch_size" in error
