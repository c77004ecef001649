"""`check`: the config's objective on virtual GPUs."""

import json
import linecache
from pathlib import Path

import pytest

from recipes import FIXED_SPLIT, LANGUAGE, PLAIN
from running import target

exhaustive = pytest.mark.exhaustive


def findings(cli, *settings, status=0):
    return json.loads(cli("check", "--json", *settings, status=status).out)["findings"]


def test_check_names_the_line_in_the_users_model(cli):
    Path("stray.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        print('noise')\n"
        "        shift = torch.ones(4)\n"
        "        return super().forward(x + shift)\n"
    )
    model = "model={_target_: stray.Net, in_features: 4, out_features: 1}"
    (finding,) = json.loads(cli("check", "--json", model, status=1).out)["findings"]
    assert (Path(finding["file"]).name, finding["line"]) == ("stray.py", 5)
    assert finding["setting"] == "gpu"


def test_check_reports_a_bad_setting_as_one(cli):
    assert "data.val is empty" in cli("check", "data.val.count=0", status=2).err
    assert "Did you mean bias" in cli("check", "model.bais=true", status=2).err


def test_check_reports_what_train_would_refuse_unless_it_is_told_not_to(cli):
    settings = [*LANGUAGE, target("loss", "recipes.UncountedTokenLoss")]
    (finding,) = findings(cli, *settings)
    assert (finding["severity"], Path(finding["file"]).name) == ("warning", "recipes.py")
    assert "count()" in finding["fix"]
    assert finding["kind"] == "loss_mean"
    assert findings(cli, *settings, "check.skip=[split, gpu, ddp, dtype]") == []


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(PLAIN["tokens"], id="tokens"),
        *(
            pytest.param(settings, id=name, marks=exhaustive)
            for name, settings in (PLAIN | FIXED_SPLIT).items()
            if name != "tokens"
        ),
        pytest.param([target("model", "recipes.Checkpointed")], id="reentrant", marks=exhaustive),
    ],
)
def test_check_finds_no_error_in_a_recipe(cli, settings):
    assert [f for f in findings(cli, *settings) if f["setting"] != "dtype"] == []


def test_check_examines_every_phase(cli):
    critic = target("objective.critic", "mistakes.StrayInTheCritic", "in_features: 1")
    (finding,) = findings(cli, *PLAIN["gan"], critic, "objective.critic.out_features=1", status=1)
    assert Path(finding["file"]).name == "mistakes.py"


@exhaustive
def test_check_follows_the_strategy(cli):
    model = target("model", "mistakes.AsksForItsDevice")
    assert findings(cli, model, "trainer.strategy=ddp") == []
    assert findings(cli, model, "trainer.strategy=dp", status=1)[0]["setting"] == "data_parallel"


def test_check_follows_the_precision(cli):
    settings = [target("model", "mistakes.FailsUnderAutocast"), "trainer.strategy=single"]
    assert {finding["severity"] for finding in findings(cli, *settings)} == {"warning"}
    (finding,) = findings(cli, *settings, "trainer.precision=bf16-mixed", status=1)
    assert (Path(finding["file"]).name, finding["kind"]) == ("mistakes.py", "autocast")
    assert "one dtype" in finding["fix"]


def test_check_follows_deterministic_mode(cli):
    settings = [target("model", "mistakes.Resamples"), "check.skip=[data_parallel, ddp, dtype]"]
    assert findings(cli, *settings) == []
    (finding,) = findings(cli, *settings, "trainer.deterministic=true", status=1)
    assert finding["kind"] == "deterministic"
    assert "grid_sample" in linecache.getline(finding["file"], finding["line"])


def test_check_leaves_a_layer_in_eval_mode_as_training_does(cli):
    (finding,) = findings(cli, target("model", "mistakes.FrozenRecurrence"), status=1)
    assert finding["kind"] == "rnn_mode"


def test_check_takes_a_timeout(cli):
    (finding,) = findings(cli, target("model", "mistakes.Hangs"), "check.timeout=2", status=1)
    assert "after 2 s" in finding["message"]
    assert "Did you mean ddp?" in cli("check", "check.skip=dpp", status=2).err
    assert "check.timeout" in cli("check", "check.timeout=0", status=2).err
