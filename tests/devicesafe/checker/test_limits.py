"""Running out of RAM or time is never the module's error."""

import os
import signal
import time

import pytest
import torch
from torch import nn

import large
from devicesafe import CannotSimulate, check
from devicesafe.simulator.simulation import simulations

ONE_GPU = ["data_parallel", "ddp", "dtype"]


class Stray(large.Tower):
    def forward(self, x):
        return super().forward(x) + torch.ones(len(x), 1)  # the fault


def inputs():
    return torch.randn(8, 4)


def test_a_billion_parameters_run_on_shapes_alone_and_keep_their_findings():
    report = check(lambda: Stray(8192, 2), inputs, skip=ONE_GPU)
    assert report.shapes_only and "on shapes alone" in str(report)
    assert [(finding.kind, "the fault" in str(finding)) for finding in report.findings] == [
        ("device_mix", True)
    ]


@pytest.mark.exhaustive
def test_a_correct_large_module_passes_every_setting():
    report = check(lambda: large.Tower(4096, 8), inputs)
    assert (report.findings, report.skipped, report.shapes_only) == ([], {}, True)


class Greedy(nn.Linear):
    """It stands for a module whose values need more than the machine has."""

    def __init__(self, fail, even_without_values=False):
        super().__init__(4, 1)
        self.fail, self.always = fail, even_without_values

    def forward(self, x):
        if self.always or not simulations[-1].shapes_only:
            self.fail(x)
        return super().forward(x)


def killed(x):
    os.kill(os.getpid(), signal.SIGKILL)


def refused(x):
    raise MemoryError


def computing(x):
    while True:
        x = x * 1


@pytest.mark.parametrize(
    "fail", [killed, refused, pytest.param(computing, marks=pytest.mark.exhaustive)]
)
def test_what_runs_out_is_tried_on_shapes_alone_and_is_no_error(fail):
    options = {"skip": ONE_GPU, "timeout": 4 if fail is computing else 60}
    report = check(lambda: Greedy(fail), inputs, **options)
    assert (report.findings, report.shapes_only) == ([], True)
    with pytest.raises(CannotSimulate, match=r"could not finish.*test_limits.py"):
        check(lambda: Greedy(fail, True), inputs, **options)


@pytest.mark.exhaustive
def test_a_module_that_waits_for_ever_is_still_an_error():
    report = check(lambda: Greedy(lambda x: time.sleep(600)), inputs, skip=ONE_GPU, timeout=4)
    assert [finding.kind for finding in report.errors] == ["hang"]
