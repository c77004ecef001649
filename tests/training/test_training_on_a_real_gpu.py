"""What only hardware can show: that training on it learns, and resumes bit for bit."""

import os
import re

import pytest

from rendering import own_config, render
from running import assert_same_weights, checkpoint, python, run

pytestmark = [pytest.mark.exhaustive, pytest.mark.usefixtures("real_gpus", "workdir")]


def test_the_smoke_test_trains_the_gradient_loss(tmp_path, real_gpus):
    folder = render(tmp_path)
    env = os.environ | {"PYTHONPATH": f"{folder / 'src'}{os.pathsep}{os.environ['PYTHONPATH']}"}
    command = python("-rA", "-k", "not virtual", "tests/test_smoke.py", package="pytest")
    printed = run(command, cwd=folder, env=env).stdout
    assert len(re.findall("^PASSED", printed, re.MULTILINE)) == (3 if real_gpus > 1 else 2)


@pytest.mark.parametrize(
    ("strategy", "precision"),
    [("single", "32-true"), ("ddp", "16-mixed"), ("fsdp", "bf16-mixed")],
)
def test_a_deterministic_run_resumes_bit_for_bit(real_gpus, strategy, precision):
    command = python("train", *own_config("denoise"), "trainer.max_steps=20", "workers=0")
    command += ["trainer.accelerator=cuda", "trainer.deterministic=true"]
    command += [f"trainer.strategy={strategy}", f"trainer.precision={precision}"]
    command += [f"trainer.devices={1 if strategy == 'single' else min(real_gpus, 2)}"]
    run([*command, "run_dir=uninterrupted"])
    stop = "trainer.callbacks.stop={_target_: mine.Terminate, step: 7}"
    run([*command, "run_dir=run", stop], status=143)
    assert checkpoint()["global_step"] == 7
    run([*command, "run_dir=run"])
    assert_same_weights("run", "uninterrupted")
