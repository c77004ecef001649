"""What a release offered still exists, and what it stored still opens."""

import inspect
import json
import pkgutil
import re
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

from demo.config import Config
from demo.config.saved import flatten
from running import checkpoint, logged, python, run, summary

RELEASE = Path(__file__).parents[1] / "releases" / "1"
INTERFACE = json.loads((RELEASE / "interface.json").read_text())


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


def named_arguments(function):
    """As interface.json lists them: a trailing = marks an argument that has a default."""
    return [
        argument.name + ("" if argument.default is argument.empty else "=")
        for argument in inspect.signature(function).parameters.values()
        if argument.name != "self"
        if argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
    ]


def test_names_keep_their_arguments():
    """New arguments must come last, and have a default."""
    for name, released in INTERFACE["names"].items():
        found = pkgutil.resolve_name(name)
        if not released:
            continue
        arguments = named_arguments(found)
        assert arguments[: len(released)] == released, name
        assert all(argument.endswith("=") for argument in arguments[len(released) :]), name


def test_config_keys_keep_their_defaults():
    defaults = dict(flatten(asdict(Config())))
    for key, released in INTERFACE["keys"].items():
        assert key in defaults
        assert released in ("???", defaults[key]), key  # a required key may become optional


@pytest.mark.parametrize(("command", "flags"), INTERFACE["flags"].items())
def test_commands_keep_their_flags(command, flags):
    *subpackage, name = command.split()  # such as "train" or "devicesafe check"
    package = ".".join(["demo", *subpackage])
    usage = run(python(name, "--help", package=package)).stdout
    assert set(flags) <= set(re.findall(r"-[\w-]+", usage))
