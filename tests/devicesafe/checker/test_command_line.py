"""`devicesafe check`: how a module is named, what is printed, and what bad input gets."""

import json
import subprocess
import sys

import pytest
from torch import nn

from devicesafe.__main__ import main
from devicesafe.checker.target import Target

ONLY_GPU = ["--skip=data_parallel", "--skip=ddp", "--skip=dtype"]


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
    command = ["-m", "devicesafe", "check", f"{file}:Net", "--inputs", f"{file}:inputs"]
    done = subprocess.run([sys.executable, *command, "--json"], capture_output=True, text=True)
    (finding,) = json.loads(done.stdout)["findings"]
    assert done.returncode == 1
    assert list(finding) == ["severity", "setting", "file", "line", "message", "fix", "kind"]
    assert (finding["file"], finding["line"]) == (str(file), 7)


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
    assert main(["check", *command.split(), "--json", *ONLY_GPU]) == 1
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
        ("run -m missing.module", "missing.module"),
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
    assert printed.out == ""
    (line,) = printed.err.splitlines()
    assert cause in line
