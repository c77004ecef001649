"""The checker's promises beyond finding faults: its reports, its limits and its commands."""

import functools
import json
import os
import runpy
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

from demo.devicesafe import BadInput, CannotSimulate, assert_device_safe, check
from demo.devicesafe.__main__ import main
from demo.devicesafe.checker import processes

CASES = Path(__file__).with_name("cases")
FORUM = CASES / "forum_gradient_filters.py"
SETTINGS = ("gpu", "data_parallel", "ddp", "dtype")


class Runs(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(4, 4), function

    def forward(self, x):
        return self.function(self.layer(x))


def only(setting):
    return [other for other in SETTINGS if other != setting]


def check_function(function, **options):
    return check(lambda: Runs(function), lambda: torch.randn(8, 4), **options)


def body_of(function):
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


def test_what_cannot_be_simulated_is_neither_a_bug_nor_a_pass():
    with pytest.raises(CannotSimulate, match="CUDA graphs"):
        check_function(lambda x: torch.cuda.CUDAGraph(), skip=only("gpu"))


def test_ddp_is_skipped_without_parameters():
    report = check(nn.MSELoss, lambda: {"input": torch.ones(4), "target": torch.zeros(4)})
    assert (report.findings, list(report.skipped)) == ([], ["ddp"])


@pytest.mark.parametrize(
    "inputs", [(torch.ones(1, 4), torch.ones(4, 2)), (torch.eye(4), torch.ones(4, 2))]
)
def test_data_parallel_is_skipped_for_inputs_that_are_no_batch(inputs):
    class Product(nn.Module):
        def forward(self, left, right):
            return left @ right

    report = check(Product, lambda: inputs, skip=only("data_parallel"))
    assert report.findings == []
    assert "data_parallel" in report.skipped


class TakesExtra(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, extra):
        return self.function(x, extra)


@pytest.mark.parametrize(
    ("function", "extra", "message"),
    [
        (lambda x, ends: x[range(len(x)), ends[: len(x)]], [0, 1, 2, 3], "`extra` is a list"),
        (lambda x, keys: (x @ keys.T).amax(1).mean(), torch.eye(8), "cuts `extra`"),
        (lambda x, state: x + state, torch.arange(64.0).view(2, 4, 8), "cuts `extra`"),
        (lambda x, pads: nn.functional.pad(x[:, None], pads), [1, 0, 0, 1], None),
        (lambda x, names: x + len(names[0]), ["a", "b", "c", "d"], None),
    ],
)
def test_an_argument_that_data_parallel_cuts_wrongly(function, extra, message):
    report = check(
        lambda: TakesExtra(function), lambda: (torch.randn(4, 8), extra), skip=only("data_parallel")
    )
    assert [message in finding.message for finding in report.findings] == [True] * bool(message)
    assert "data_parallel" not in report.skipped


def test_autocast_only_warns():
    def unsafe(x):
        return nn.functional.binary_cross_entropy(x.sigmoid(), torch.ones_like(x))

    report = check_function(unsafe, skip=only("dtype"))
    assert [finding.severity for finding in report.findings] == ["warning"]
    assert report.exit_status == 0


def test_nan_in_float16_only_warns():
    report = check_function(lambda x: 0 * x / (0 * x + 1e-12), skip=only("dtype"))
    assert [(f.severity, "NaN" in f.message) for f in report.findings] == [("warning", True)]


def test_works_after_the_caller_has_used_threads_and_autograd():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        layer = nn.Linear(512, 512)
        layer(torch.randn(512, 512)).exp().sum().backward()
        assert_device_safe(lambda: layer, lambda: torch.randn(512, 512), skip=only("gpu"))
    finally:
        torch.set_num_threads(before)


def test_spawns_where_it_cannot_fork(monkeypatch):
    monkeypatch.setattr(processes, "_can_fork", lambda: False)
    with pytest.raises(CannotSimulate, match="lambda"):
        check_function(abs)
    layer, inputs = functools.partial(nn.Linear, 4, 4), functools.partial(torch.ones, 4, 4)
    assert check(layer, inputs, skip=only("data_parallel")).findings == []


def test_a_module_in_place_of_its_maker_is_refused():
    with pytest.raises(BadInput, match="lambda"):
        check(nn.Linear(1, 1), lambda: torch.ones(1))


def test_json_is_alone_on_stdout_and_the_file_is_imported_on_virtual_gpus(tmp_path):
    source = """import torch
print("importing")
SCALE = torch.ones(4).cuda()
class Net(torch.nn.Module):
    def forward(self, x):
        print("running")
        return x * SCALE
def inputs():
    return torch.ones(4, 4)
"""
    file = tmp_path / "net.py"
    file.write_text(source)
    command = ["-m", "demo.devicesafe", "check", f"{file}:Net", "--inputs", f"{file}:inputs"]
    done = subprocess.run([sys.executable, *command, "--json"], capture_output=True, text=True)
    (finding,) = json.loads(done.stdout)["findings"]
    assert done.returncode == 1
    assert list(finding) == ["severity", "setting", "file", "line", "message", "fix"]
    assert (finding["file"], finding["line"]) == (str(file), 7)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("", "required"),
        ("check net.py:Net", "--inputs"),
        ("check net.py --inputs net.py:inputs", "FILE.py:name"),
        ("check missing.py:Net --inputs net.py:inputs", "missing.py"),
        ("check net.py:Missing --inputs net.py:inputs", "Missing"),
        ("check net.py:Linear --inputs net.py:inputs", "without arguments"),
        ("check net.py:inputs --inputs net.py:inputs", "nn.Module"),
        ("check typo.py:Net --inputs net.py:inputs", "SyntaxError"),
        ("check net.py:Net --inputs net.py:inputs --gpus 1", "2 or more"),
        ("check net.py:Net --inputs net.py:inputs --skip tpu", "tpu"),
        ("run", "name a script"),
        ("run missing.py", "missing.py"),
        ("run -m missing.module", "missing.module"),
        ("run --gpus 0 net.py", "1 or more"),
        ("run graph.py", "CUDA graphs"),
    ],
)
def test_bad_input_gets_one_line(command, cause, tmp_path, monkeypatch, capfd):
    (tmp_path / "net.py").write_text("from torch.nn import Linear, ReLU as Net\ninputs = tuple")
    (tmp_path / "typo.py").write_text("def")
    (tmp_path / "graph.py").write_text("import torch\ntorch.cuda.CUDAGraph()")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", [*sys.path])
    assert main(command.split()) == 2
    printed = capfd.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert cause in printed.err
