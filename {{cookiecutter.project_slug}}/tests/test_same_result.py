"""Neither the device count nor an interruption changes what configs/default.yaml trains."""

import pytest
import torch
from torch import nn

from {{ cookiecutter.project_slug }} import config
from {{ cookiecutter.project_slug }}.commands import parts

SHORT = ["batch_size=4", "trainer.max_steps=4", "trainer.accumulate_grad_batches=1"]
SHORT += ["trainer.strategy=auto", "trainer.deterministic=true"]


def depends_on_the_split(layer):
    dropout = isinstance(layer, nn.modules.dropout._DropoutNd) and layer.p > 0
    return dropout or isinstance(layer, nn.modules.batchnorm._BatchNorm)


def test_two_ranks_train_what_one_does(train):
    model = parts.build_module(config.load_config("configs/default.yaml"), "model")
    if any(map(depends_on_the_split, model.modules())):
        pytest.skip("dropout and BatchNorm depend on how the batch is split")
    # Adam would blow up the rounding error of a gradient near zero.
    plain = [*SHORT, "optimizer={_target_: torch.optim.SGD, lr: 0.01}", "scheduler=null"]
    plain += ["trainer.accelerator=cpu", "trainer.precision=32-true"]
    one = train("one", *plain, "trainer.devices=1")
    two = train("two", *plain, "trainer.devices=2")
    torch.testing.assert_close(two["state_dict"], one["state_dict"], rtol=0, atol=1e-5)


def test_a_stopped_run_ends_on_the_same_weights(train):
    alone = [*SHORT, "trainer.devices=1"]
    whole = train("whole", *alone)
    terminate = "trainer.callbacks=[{_target_: tests.parts.Terminate, step: 2}]"
    assert train("parts", *alone, terminate, status=143)["global_step"] == 2
    resumed = train("parts", *alone)
    torch.testing.assert_close(resumed["state_dict"], whole["state_dict"], rtol=0, atol=0)
