"""What would differ silently is said once by `train` and `check`, with a remedy that works."""

import json
import linecache
from pathlib import Path

import pytest

from recipes import CLASS_WEIGHTS, CLASSES, FIXED_SPLIT, LANGUAGE, PLAIN
from running import ON_CPU, assert_same_weights

exhaustive = pytest.mark.exhaustive
SHORT = ["trainer.max_steps=3", ON_CPU]
MICRO = "micro_batch_size=2"
TWO_MEANS = (
    "loss={_target_: demo.losses.WeightedSum, terms: "
    f"{{weighted: {CLASS_WEIGHTS}, plain: {{_target_: torch.nn.MultiMarginLoss}}}}}}"
)


def target(key, name, arguments=""):
    return f"{key}={{_target_: {name}, {arguments}}}"


# The settings, what the warning must name, and the remedy that it gives.
CASES = {
    "dropout": ([target("model", "mine.Net", "dropout: 0.1")], "dropout (`model.2`)", MICRO),
    "functional dropout": ([target("model", "troubles.FunctionalDropout")], "random", MICRO),
    "hidden by zeros": ([target("model", "troubles.NoiseBeforeZeros")], "random", MICRO),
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
        (target("model", "troubles.pretrained"), "`model` trains in eval mode"),
        (target("model", "troubles.CentresTheBatch"), "not the mean of its parts"),
        (target("objective", "troubles.ForgottenHead"), "No phase trains `head.weight`"),
        (target("data.train", "troubles.OwnGenerator", "count: 9"), "global generator"),
        (target("model", "troubles.Anneals"), "changes `model.passes` with each pass"),
        (target("model", "troubles.OwnNoise"), "changes a generator"),
        (target("model", "troubles.ClipsItsWeights"), "forward pass changes `model.0.weight`"),
        (target("metrics.rms", "troubles.root_mean_square"), "metric rms is no mean"),
    ],
)
def test_what_a_fixed_split_does_not_mend(cli, setting, named):
    (warning,) = warnings_in(cli("train", setting, MICRO, *SHORT).err)
    assert named in warning


def test_one_sample_is_no_whole_batch(cli):
    assert "gets one sample" in cli("train", *PLAIN["contrastive"], "val_batch_size=1", *SHORT).err


def test_the_probe_leaves_a_shared_module_alone(cli):
    cli("train", target("model", "troubles.cached_net"), *SHORT)
    cli("train", target("model", "mine.Net"), *SHORT, "check.skip=[split]", "run_dir=unprobed")
    assert_same_weights("run", "unprobed")


def test_a_frozen_teacher_gets_no_warning(cli):
    assert not cli("train", target("objective", "troubles.FrozenTeacher"), *SHORT).err


@exhaustive
def test_two_ranks_warn_once(cli):
    settings, _, _ = CASES["BatchNorm"]
    assert len(warnings_in(cli("train", *settings, *SHORT, "trainer.devices=2").err)) == 1


def findings(cli, *settings, status=0):
    return json.loads(cli("check", "--json", *settings, status=status).out)["findings"]


def test_check_warns_too_unless_it_is_told_not_to(cli):
    settings, named, _ = CASES["contrastive"]
    (finding,) = findings(cli, *settings)
    assert (finding["severity"], Path(finding["file"]).name) == ("warning", "recipes.py")
    assert named in finding["fix"]
    assert finding["kind"] == "loss_mean"
    assert findings(cli, *settings, "check.skip=[split, gpu, ddp, dtype]") == []


@pytest.mark.parametrize(
    "settings",
    [
        *(pytest.param(PLAIN[name], id=name) for name in ("gan", "tokens", "unused")),
        *(
            pytest.param(settings, id=f"all {name}", marks=exhaustive)
            for name, settings in (PLAIN | FIXED_SPLIT).items()
        ),
        pytest.param([target("model", "recipes.Checkpointed")], id="reentrant", marks=exhaustive),
    ],
)
def test_check_finds_no_error_in_a_recipe(cli, settings):
    assert [f for f in findings(cli, *settings) if f["setting"] != "dtype"] == []


def test_check_examines_every_phase(cli):
    critic = target("objective.critic", "troubles.StrayInTheCritic", "in_features: 1")
    (finding,) = findings(cli, *PLAIN["gan"], critic, "objective.critic.out_features=1", status=1)
    assert Path(finding["file"]).name == "troubles.py"


def test_check_follows_the_strategy(cli):
    model = target("model", "troubles.AsksForItsDevice")
    assert findings(cli, model, "trainer.strategy=ddp") == []
    assert findings(cli, model, "trainer.strategy=dp", status=1)[0]["setting"] == "data_parallel"


def test_check_follows_the_precision(cli):
    settings = [target("model", "troubles.FailsUnderAutocast"), "trainer.strategy=single"]
    assert {finding["severity"] for finding in findings(cli, *settings)} == {"warning"}
    (finding,) = findings(cli, *settings, "trainer.precision=bf16-mixed", status=1)
    assert (Path(finding["file"]).name, finding["kind"]) == ("troubles.py", "autocast")
    assert "one dtype" in finding["fix"]


def test_check_follows_deterministic_mode(cli):
    settings = [target("model", "troubles.Resamples"), "check.skip=[data_parallel, ddp, dtype]"]
    assert findings(cli, *settings) == []
    (finding,) = findings(cli, *settings, "trainer.deterministic=true", status=1)
    assert finding["kind"] == "deterministic"
    assert "grid_sample" in linecache.getline(finding["file"], finding["line"])


def test_check_leaves_a_layer_in_eval_mode_as_training_does(cli):
    (finding,) = findings(cli, target("model", "troubles.FrozenRecurrence"), status=1)
    assert finding["kind"] == "rnn_mode"


def test_check_takes_a_timeout(cli):
    (finding,) = findings(cli, target("model", "troubles.Hangs"), "check.timeout=2", status=1)
    assert "after 2 s" in finding["message"]
    assert "Did you mean ddp?" in cli("check", "check.skip=dpp", status=2).err
    assert "check.timeout" in cli("check", "check.timeout=0", status=2).err
