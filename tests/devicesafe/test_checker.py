"""The checker's promises beyond finding faults: its reports, its limits and its commands."""

import json
import os
import re
import runpy
import subprocess
import sys
import threading
from pathlib import Path
from typing import get_args

import pytest
import torch
from torch import nn

from demo.commands import preflight
from demo.devicesafe import (
    BadInput,
    CannotSimulate,
    DeviceError,
    Finding,
    assert_device_safe,
    check,
)
from demo.devicesafe.__main__ import main
from demo.devicesafe.checker.report import Kind
from demo.devicesafe.checker.target import Target
from rendering import REPO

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


class Detector(nn.Module):
    """As torchvision's: a list of images in, and a list of dicts out."""

    def __init__(self, broadcasts=False):
        super().__init__()
        self.conv, self.channels = nn.Conv2d(3, 4, 1), 3 if broadcasts else 1

    def forward(self, images, targets=None):
        scale = images[0].new_ones(self.channels, 1, 1)
        return [{"boxes": self.conv(image * scale).flatten(1).T} for image in images]


def boxes(*counts):
    return [{"boxes": torch.rand(count, 4), "id": torch.tensor(count)} for count in counts]


@pytest.mark.parametrize(
    ("broadcasts", "targets", "outcome"),
    [
        (False, None, "to have 3 channels, but got 1"),
        (True, None, "Nothing raises"),
        (True, boxes(1, 2, 0, 5), "It then fails"),
    ],
)
def test_a_list_of_samples_under_data_parallel(broadcasts, targets, outcome):
    images = [torch.rand(3, size, 5) for size in (4, 5, 6, 7)]
    report = check(
        lambda: Detector(broadcasts), lambda: (images, targets), skip=only("data_parallel")
    )
    (error,) = report.errors
    assert (error.kind, "data_parallel" in report.skipped) == ("scatter", False)
    assert "`images` has an item for each sample" in error.message
    assert outcome in error.message


@pytest.mark.parametrize(("sizes", "kinds"), [((8, 8, 8, 8), []), ((4, 8, 5, 6), ["scatter"])])
def test_a_list_of_batches_is_no_list_of_samples(sizes, kinds):
    class Pooled(nn.Module):
        def forward(self, levels):
            return sum(torch.cdist(level, level).mean() for level in levels)

    levels = [torch.randn(size, 4) for size in sizes]
    report = check(Pooled, lambda: (levels,), skip=only("data_parallel"))
    assert [finding.kind for finding in report.findings] == kinds
    assert "data_parallel" not in report.skipped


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
    assert list(finding) == ["severity", "setting", "file", "line", "message", "fix", "kind"]
    assert (finding["file"], finding["line"]) == (str(file), 7)


def test_every_kind_is_documented():
    section = (
        (REPO / "docs/checker.md").read_text().partition("### Kinds")[2].partition("\n### ")[0]
    )
    rows = re.findall(r"^\| (`.*?) \|", section, re.M)
    assert set(re.findall(r"`(.*?)`", " ".join(rows))) == {
        *get_args(Kind),
        *get_args(preflight.Kind),
    }
    assert Finding("error", "gpu", "net.py", 1, "message", "fix").kind == "other"


def test_a_rule_that_the_checker_does_not_know_is_still_a_finding():
    def refused(x):
        raise DeviceError("CUDA refuses this", "a rule of the future")

    (error,) = check_function(refused, skip=only("gpu")).errors
    assert (error.kind, error.file, error.line) == ("other", *body_of(refused))


def test_scripted_code_is_checked_too():
    def shifted(x):
        return x + torch.ones(4)

    report = check(
        lambda: Runs(torch.jit.script(shifted)), lambda: torch.ones(4, 4), skip=only("gpu")
    )
    assert [(error.file, error.line) for error in report.errors] == [body_of(shifted)]


@pytest.mark.parametrize(
    "words",
    [
        ["torch.nn:Conv1d", "3", "4", "(5,)", "bias=False", "padding=same"],
        ["torch.nn:Conv1d(3, 4, (5,), bias=False, padding='same')"],
        ["torch.nn.Conv1d(3, 4)", "(5,)", "bias=false", 'padding="same"'],
        [
            "torch:nn.Conv1d",
            "3,",
            "out_channels=4,",
            "kernel_size=[5]",
            "bias=False",
            "padding=same",
        ],
    ],
)
def test_spellings_of_a_module_with_arguments(words):
    assert repr(Target.parse(*words)()) == repr(nn.Conv1d(3, 4, 5, bias=False, padding="same"))


@pytest.mark.parametrize(
    "command",
    [
        "shifts:Shifted 3 by=-1e-3 --inputs torch:ones 4 3 dtype=torch.float32",
        "--inputs shifts.py:inputs shifts.py:Shifted 3 -1",
        "shifts:Shifted --gpus 2 3 -1e-3 --inputs=torch:ones(4,3)",
    ],
)
def test_check_takes_importable_names_and_arguments(command, tmp_path, monkeypatch, capfd):
    (tmp_path / "shifts.py").write_text(
        "import torch\n"
        "class Shifted(torch.nn.Module):\n"
        "    def __init__(self, width, by):\n"
        "        super().__init__()\n"
        "        self.shift = torch.full((width,), by)\n"
        "    def forward(self, x):\n"
        "        return x + self.shift\n"
        "inputs = lambda: torch.ones(4, 3)\n"
    )
    monkeypatch.chdir(tmp_path)
    assert main(["check", *command.split(), "--json", *(f"--skip={s}" for s in only("gpu"))]) == 1
    (finding,) = json.loads(capfd.readouterr().out)["findings"]
    assert (finding["kind"], finding["line"]) == ("device_mix", 5)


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
        ("check --inputs net.py:inputs", "name the module"),
        ("check no.such:Net --inputs net.py:inputs", "No module named 'no'"),
        ("check torch.nn:Linear 3 --inputs net.py:inputs", "out_features"),
        ("check torch.nn:Linear -3 4 --inputs net.py:inputs", "negative dimension"),
        ("check torch.nn:ReLU --inputs torch:ones wide", "cannot call ones"),
        ("check torch.nn:Linear [3 4 --inputs net.py:inputs", "'[3'"),
        ("check torch.nn:Linear(3,exit()) --inputs net.py:inputs", "literals"),
        ("check torch.nn:Linear(3,4 --inputs net.py:inputs", "package.module:name"),
        ("check torch.nn:ReLU(inplace=True) inplace=False --inputs net.py:inputs", "twice"),
        ("check net.py:Net --inputs net.py:inputs --precision 8", "16-mixed"),
        ("check net.py:Net --inputs net.py:inputs --quickly", "--quickly"),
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
