"""What the checker reports: one finding per cause, also for hangs and crashes, and its limits."""

import os
import re
import runpy
import threading
from pathlib import Path
from typing import get_args

import pytest
import torch
from torch import nn

from devicesafe import BadInput, CannotSimulate, DeviceError, Finding, assert_device_safe, check
from devicesafe.engine.preflight import cautions
from devicesafe.findings import Kind
from rendering import MANUAL

CASES = Path(__file__).parents[1] / "cases"
FORUM = CASES / "forum_gradient_filters.py"
SETTINGS = ("gpu", "data_parallel", "ddp", "dtype")


class Runs(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(4, 4), function

    def forward(self, x):
        return self.function(self.layer(x))


def only(setting):
    """The settings to skip, so that only this one runs."""
    return [other for other in SETTINGS if other != setting]


def check_function(function, **options):
    return check(lambda: Runs(function), lambda: torch.randn(8, 4), **options)


def body_of(function):
    """The file and the line of a function's first statement."""
    return __file__, function.__code__.co_firstlineno + 1


def test_a_finding_names_the_line_the_attribute_the_use_and_the_fix():
    case = runpy.run_path(str(FORUM))
    with pytest.raises(AssertionError) as failure:
        assert_device_safe(case["Broken"], case["inputs"], skip=only("data_parallel"))
    text = " ".join(str(failure.value).split())
    assert "forum_gradient_filters.py:29: error [data_parallel] self.step = step_filter" in text
    assert "`step` is on cuda:0, but is used on cuda:1 at" in text
    assert "forum_gradient_filters.py:20. Fix: Register it as a buffer" in text


def test_two_causes_give_two_findings():
    def two_strays(x):
        first = torch.ones(4)
        second = torch.zeros(4)
        return (x + first) * first + second

    _, line = body_of(two_strays)
    assert [finding.line for finding in check_function(two_strays).findings] == [line, line + 1]


def test_ddp_overwrites_a_buffer_that_feeds_training():
    faulty = runpy.run_path(str(CASES.with_name("modules") / "faulty.py"))
    (error,) = check(faulty["LocalQueue"], faulty["inputs"], skip=only("ddp")).errors
    assert "`queue`" in error.message
    assert "overwrites" in error.message


def test_a_failure_on_the_cpu_is_reported_as_that():
    def misshapen(x):
        return x.view(7)

    (error,) = check_function(misshapen).findings
    assert (error.file, error.line) == body_of(misshapen)
    assert "plain CPU" in error.message


def test_a_hang_is_a_finding():
    def hangs(x):
        return threading.Event().wait() if x.is_cuda else x

    report = check_function(hangs, timeout=4)
    assert [(error.file, error.line) for error in report.errors] == [body_of(hangs)]
    assert report.skipped["ddp"] == "an earlier run timed out"


def test_an_abort_is_a_finding():
    def aborts(x):
        return os.abort() if torch.distributed.is_initialized() else x

    (error,) = check_function(aborts, skip=only("ddp")).errors
    assert (error.setting, error.file, error.line) == ("ddp", *body_of(aborts))


@pytest.mark.exhaustive
def test_what_cannot_be_simulated_is_neither_a_bug_nor_a_pass():
    with pytest.raises(CannotSimulate, match="CUDA graphs"):
        check_function(lambda x: torch.cuda.CUDAGraph(), skip=only("gpu"))


def test_ddp_is_skipped_without_parameters():
    report = check(nn.MSELoss, lambda: {"input": torch.ones(4), "target": torch.zeros(4)})
    assert report.findings == []
    assert list(report.skipped) == ["ddp"]


def test_autocast_only_warns():
    def unsafe(x):
        return nn.functional.binary_cross_entropy(x.sigmoid(), torch.ones_like(x))

    report = check_function(unsafe, skip=only("dtype"))
    assert [finding.severity for finding in report.findings] == ["warning"]
    assert report.exit_status == 0


def test_nan_in_float16_only_warns():
    report = check_function(lambda x: 0 * x / (0 * x + 1e-12), skip=only("dtype"))
    assert [(f.severity, f.kind) for f in report.findings] == [("warning", "not_finite")]


def test_works_after_the_caller_has_used_threads_and_autograd():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        layer = nn.Linear(512, 512)
        layer(torch.randn(512, 512)).exp().sum().backward()
        assert_device_safe(lambda: layer, lambda: torch.randn(512, 512), skip=only("gpu"))
    finally:
        torch.set_num_threads(before)


def test_a_module_in_place_of_its_maker_is_refused():
    with pytest.raises(BadInput, match="lambda"):
        check(nn.Linear(1, 1), lambda: torch.ones(1))


def test_every_kind_is_documented():
    page = (MANUAL / "checker.md").read_text()
    section = page.partition("### Kinds")[2].partition("\n### ")[0]
    first_column = " ".join(re.findall(r"^\| (`.*?) \|", section, re.M))
    documented = set(re.findall(r"`(.*?)`", first_column))
    assert documented == {*get_args(Kind), *get_args(cautions.Kind)}


def test_a_finding_can_be_built_without_a_kind():
    assert Finding("error", "gpu", "net.py", 1, "message", "fix").kind == "other"


def test_a_rule_that_the_checker_does_not_know_is_still_a_finding():
    def refused(x):
        raise DeviceError("CUDA refuses this", "a rule of the future")

    (error,) = check_function(refused, skip=only("gpu")).errors
    assert (error.kind, error.file, error.line) == ("other", *body_of(refused))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_scripted_code_is_checked_too():
    def shifted(x):
        return x + torch.ones(4)

    report = check(
        lambda: Runs(torch.jit.script(shifted)), lambda: torch.ones(4, 4), skip=only("gpu")
    )
    assert [(error.file, error.line) for error in report.errors] == [body_of(shifted)]
