"""Device bugs show up without a GPU."""

from pathlib import Path

import pytest
import torch
from devicesafe import assert_device_safe

from {{ cookiecutter.project_slug }} import load_config, losses, project

# A file that others only extend can opt out with a leading underscore.
CONFIGS = sorted(Path(__file__).parents[1].glob("configs/**/[!_]*.y*ml"))


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.name)
def test_the_objective_of_every_config(path):
    outcome = project.check(load_config(path))
    assert outcome.status == 0, outcome.text


@pytest.mark.skipif(not hasattr(losses, "GradientLoss"), reason="the example has been deleted")
def test_gradient_loss():
    def make_inputs():
        return torch.rand(4, 3, 8, 8, requires_grad=True), torch.rand(4, 3, 8, 8)

    assert_device_safe(losses.GradientLoss, make_inputs)
