"""The preflight: `train` warns once of what would differ silently, with a remedy that works."""

import pytest

from recipes import CLASS_WEIGHTS, CLASSES, LANGUAGE, PLAIN
from running import ON_CPU, assert_same_weights, target

exhaustive = pytest.mark.exhaustive
SHORT = ["trainer.max_steps=3", ON_CPU]
MICRO = "micro_batch_size=2"
TWO_MEANS = (
    "loss={_target_: demo.losses.WeightedSum, terms: "
    f"{{weighted: {CLASS_WEIGHTS}, plain: {{_target_: torch.nn.MultiMarginLoss}}}}}}"
)


# The settings, what the warning must name, and the remedy that it gives.
CASES = {
    "dropout": ([target("model", "mine.Net", "dropout: 0.1")], "dropout (`model.2`)", MICRO),
    "functional dropout": ([target("model", "split_dependent.FunctionalDropout")], "random", MICRO),
    "hidden by zeros": ([target("model", "split_dependent.NoiseBeforeZeros")], "random", MICRO),
    "BatchNorm": ([target("model", "recipes.NormalisedNet")], "BatchNorm (`model.2`)", MICRO),
    "buffer": ([target("model", "recipes.SpectralNet")], "`model.0.weight_u`", MICRO),
    "tokens": (
        [*LANGUAGE, target("loss", "recipes.UncountedTokenLoss")],
        "count()",
        "loss._target_=recipes.TokenLoss",
    ),
    "contrastive": (
        [target("loss", "recipes.Contrastive", "whole_batch: false")],
        "whole_batch = True",
        "loss.whole_batch=true",
    ),
    "two kinds of mean": ([*CLASSES, TWO_MEANS], "whole_batch = True", "loss.whole_batch=true"),
    "sum": (["loss.reduction=sum"], "take the mean", "loss.reduction=mean"),
}


def warnings_in(text):
    return [line for line in text.splitlines() if line.startswith("warning: ")]


@pytest.mark.parametrize(("settings", "named", "remedy"), CASES.values(), ids=CASES)
def test_train_warns_once_and_the_remedy_works(cli, settings, named, remedy):
    (warning,) = warnings_in(cli("train", *settings, *SHORT, "run_dir=warned").err)
    assert named in warning
    command = ["train", *settings, remedy, "trainer.max_steps=3"]
    assert not warnings_in(cli(*command, "--virtual-gpus=1", "run_dir=one").err)
    cli(*command, "--virtual-gpus=2", "trainer.strategy=dp")
    assert_same_weights("run", "one", within=1e-5)


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        (target("model", "mistakes.pretrained"), "`model` trains in eval mode"),
        (target("model", "split_dependent.CentresTheBatch"), "not the mean of its parts"),
        (target("objective", "mistakes.ForgottenHead"), "No phase trains `head.weight`"),
        (target("data.train", "split_dependent.OwnGenerator", "count: 9"), "global generator"),
        (target("model", "split_dependent.Anneals"), "changes `model.passes` with each pass"),
        (target("model", "split_dependent.OwnNoise"), "changes a generator"),
        (
            target("model", "split_dependent.ClipsItsWeights"),
            "forward pass changes `model.0.weight`",
        ),
        (target("metrics.rms", "split_dependent.root_mean_square"), "metric rms is not a mean"),
    ],
)
def test_train_warns_of_what_micro_batch_size_cannot_fix(cli, setting, named):
    (warning,) = warnings_in(cli("train", setting, MICRO, *SHORT).err)
    assert named in warning


def test_validating_a_whole_batch_loss_on_single_samples_warns(cli):
    assert "gets one sample" in cli("train", *PLAIN["contrastive"], "val_batch_size=1", *SHORT).err


def test_the_probe_leaves_a_shared_module_alone(cli):
    cli("train", target("model", "unusual.cached_net"), *SHORT)
    cli("train", target("model", "mine.Net"), *SHORT, "check.skip=[split]", "run_dir=unprobed")
    assert_same_weights("run", "unprobed")


def test_a_frozen_teacher_gets_no_warning(cli):
    assert not cli("train", target("objective", "unusual.FrozenTeacher"), *SHORT).err


@exhaustive
def test_two_ranks_warn_once(cli):
    settings, _, _ = CASES["BatchNorm"]
    assert len(warnings_in(cli("train", *settings, *SHORT, "trainer.devices=2").err)) == 1
