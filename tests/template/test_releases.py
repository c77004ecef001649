"""What a release offered still exists, and what it stored still opens."""

import json
import os
import pkgutil
import re
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

from demo import load_model
from demo.models import PreviousDifference
from devicesafe.engine.config import Config
from devicesafe.engine.config.saved import flatten
from devicesafe.images import Crop
from pages import moved_names
from rendering import project
from running import checkpoint, logged, python, run, summary

RELEASE = Path(__file__).parents[1] / "releases" / "1"
SECOND = RELEASE.with_name("2")
INTERFACES = [json.loads((each / "interface.json").read_text()) for each in (RELEASE, SECOND)]
FLAGS = INTERFACES[0]["flags"] | INTERFACES[1]["flags"]


@pytest.mark.parametrize("name", ["one_process", "two_ranks"])
def test_a_stopped_run_continues_to_the_released_weights(cli, name):
    shutil.copytree(RELEASE / name, name)
    assert "Continuing from step 8" in cli("train", f"--config={name}/config.yaml").out
    expected = torch.load(RELEASE / f"{name}.pt")
    torch.testing.assert_close(checkpoint(name)["state_dict"], expected, rtol=0, atol=1e-6)
    earlier = logged(RELEASE / name)
    assert logged(name)[: len(earlier)] == earlier
    assert summary(name)["steps"] == 20


def test_a_new_run_of_a_released_config_ends_on_the_released_weights(cli):
    cli("train", f"--config={RELEASE}/one_process/config.yaml", "run_dir=run")
    expected = torch.load(RELEASE / "one_process.pt")
    torch.testing.assert_close(checkpoint()["state_dict"], expected, rtol=0, atol=1e-6)


def test_a_checkpoint_gives_its_released_scores(cli):
    best = RELEASE / "one_process/checkpoints/best.ckpt"
    scores = json.loads(cli("evaluate", best, "--json").out)
    (row,) = [row for row in logged(RELEASE / "one_process") if row["val/loss"]]
    assert scores == pytest.approx({name: float(row[f"val/{name}"]) for name in scores})
    assert list(scores) == ["samples", "loss", "mae"]


@pytest.fixture
def second_release(workdir):
    shutil.copytree(SECOND, workdir, dirs_exist_ok=True)
    shutil.copytree(project("denoise") / "samples/val", "samples/val")


@pytest.mark.parametrize("name", ["two_phases", "ema", "batchnorm", "warned", "twelve_bits"])
def test_the_same_command_continues_a_run_under_its_own_rules(cli, second_release, name):
    out = cli("train", f"--config=configs/{name}.yaml").out
    assert "Continuing from step 8" in out
    assert out.endswith(f"Results are in runs/{name}\n")
    expected = torch.load(SECOND / f"weights/{name}.pt")
    found = checkpoint(f"runs/{name}")["state_dict"]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)


def test_a_finished_run_is_not_taken_for_another_experiment(cli, second_release):
    assert (
        "runs/finished has already finished" in cli("train", "--config=configs/finished.yaml").out
    )


@pytest.mark.parametrize("interface", INTERFACES)
def test_a_documented_name_stays_or_has_a_row_in_the_changelog(interface):
    for name in interface["names"]:
        package, _, below = name.partition(".")
        if moved_to := moved_names().get(f"my_experiment.{below}"):
            with pytest.raises((ImportError, AttributeError)):  # no re-export is left behind
                pkgutil.resolve_name(name)
            name = moved_to.replace("my_experiment", package)
        assert callable(pkgutil.resolve_name(name))


def test_a_stored_target_that_has_moved_is_migrated(cli):
    """The checkpoint is as 146d377 wrote it, with the classes that it named."""
    Path("cropping.py").write_text(
        "import mine\nclass Net(mine.Net):\n    def __init__(self, crop, difference):\n"
        "        super().__init__()\n        self.parts = [crop, difference]\n"
    )
    old = {"crop": "demo.data.crops.Crop", "difference": "demo.models.layers.PreviousDifference"}
    model = [
        "model._target_=cropping.Net",
        f"model.crop={{_target_: {old['crop']}, size: 5, augment: false}}",
        f"model.difference={{_target_: {old['difference']}, channels: 1}}",
    ]
    cli("train", *model, "trainer.max_steps=2")
    for name in ("last", "best"):
        saved = checkpoint(name=name)
        for key, target in old.items():
            saved["config"]["model"][key]["_target_"] = target
        torch.save(saved, f"run/checkpoints/{name}.ckpt")
    shutil.rmtree(Path(os.environ["XDG_STATE_HOME"], "demo"))  # that release kept no record

    crop, difference = load_model("run/checkpoints/best.ckpt").parts
    assert (crop, type(difference)) == (Crop(5, False), PreviousDifference)
    assert "Continuing from step 2" in cli("train", *model, "trainer.max_steps=3").out


@pytest.mark.parametrize("interface", INTERFACES)
def test_config_keys_keep_their_defaults(interface):
    defaults = dict(flatten(asdict(Config())))
    for key, released in interface["keys"].items():
        assert key in defaults
        if key != "trainer.sync_batchnorm":  # as CHANGELOG.md says
            assert released in ("???", defaults[key]), key  # a required key may become optional


@pytest.mark.parametrize(("command", "flags"), FLAGS.items())
def test_commands_keep_their_flags(command, flags):
    *subpackage, name = command.split()  # such as "train" or "devicesafe check"
    package = subpackage[0] if subpackage else "demo"
    usage = run(python(name, "--help", package=package)).stdout
    assert set(flags) <= set(re.findall(r"-[\w-]+", usage))
