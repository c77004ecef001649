"""`evaluate`: a checkpoint's scores on the validation set or the test set."""

import json
import os
import shutil

import pytest

from rendering import SLUGS
from running import LAST, ON_CPU, summary

exhaustive = pytest.mark.exhaustive
SHORT = "trainer.max_steps=2"


@pytest.mark.parametrize(
    "task",
    [
        "denoise",
        pytest.param("frames", marks=exhaustive),
        pytest.param("segment", marks=exhaustive),
    ],
)
def test_evaluate_needs_only_the_checkpoint(trained, cli, task):
    trained(task, "--virtual-gpus=2", "trainer.strategy=dp")
    expected = summary()["val"]
    shutil.move(LAST, "alone.ckpt")
    shutil.rmtree("run")
    shutil.rmtree("configs")
    scores = json.loads(cli("evaluate", "alone.ckpt", "--json", ON_CPU, package=SLUGS[task]).out)
    assert scores == pytest.approx(expected, rel=1e-4)
    assert os.listdir() == ["alone.ckpt"]


def test_an_override_of_the_training_set_is_pointed_to_the_validation_set(cli):
    cli("train", SHORT)
    error = cli("evaluate", LAST, "data.train.count=3", status=2).err
    assert "Did you mean data.val.count?" in error
    assert not cli("evaluate", LAST, "data.train.count=41").err  # as it was trained


def test_a_test_set_is_read_as_the_validation_set_is(cli):
    cli("train", SHORT)
    assert "data.test.root=FOLDER" in cli("evaluate", LAST, "--split=test", status=2).err
    on_test = cli("evaluate", LAST, "--json", "--split=test", "data.test.count=5").out
    assert json.loads(on_test)["samples"] == 5
    assert on_test == cli("evaluate", LAST, "--json", "data.val.count=5").out
