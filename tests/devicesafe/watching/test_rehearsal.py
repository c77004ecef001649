"""`devicesafe run` reaches every process that a script starts."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from devicesafe import rehearsal
from running import free_port

SCRIPTS = Path(__file__).parents[1] / "scripts"
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
ACCELERATE = ["--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1"]
ACCELERATE += [f"--main_process_port={free_port()}"]
exhaustive = pytest.mark.exhaustive


def run(folder, *arguments):
    command = [sys.executable, "-m", "devicesafe", "run", "--gpus", "2", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=240)


@exhaustive
@pytest.mark.parametrize("launcher", [[], [*TORCHRUN, *LOOPBACK]], ids=["spawn", "torchrun"])
def test_ddp_trains_like_the_cpu(tmp_path, launcher):
    done = run(tmp_path, *launcher, SCRIPTS / "ranks.py")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("saw ['cuda:0', 'cuda:1']") == 2


@exhaustive
@pytest.mark.parametrize(
    ("strategy", "devices", "precision", "dtype"),
    [
        ("ddp", 2, "16-mixed", "float16"),
        pytest.param("ddp_spawn", 2, "32-true", "float32"),
        pytest.param("auto", 1, "bf16-mixed", "bfloat16"),
    ],
)
def test_lightning(tmp_path, strategy, devices, precision, dtype):
    done = run(tmp_path, SCRIPTS / "lightning_fit.py", strategy, devices, precision)
    assert done.returncode == 0, done.stderr
    for rank in range(devices):
        assert f"rank {rank} on cuda:{rank} torch.{dtype}" in done.stdout


@exhaustive
@pytest.mark.parametrize(
    ("package", "launcher", "script"),
    [
        ("lightning", [], "lightning_trainer.py"),
        ("lightning", ["python"], "fabric_loop.py"),
        ("transformers", [*TORCHRUN, *LOOPBACK], "transformers_trainer.py"),
        ("accelerate", ["accelerate", "launch", *ACCELERATE], "accelerate_loop.py"),
    ],
    ids=["Lightning", "Fabric", "transformers", "accelerate"],
)
def test_a_librarys_training_gets_no_error(tmp_path, package, launcher, script):
    pytest.importorskip(package, reason="make test-recipes installs it")
    done = run(tmp_path, *launcher, SCRIPTS / "libraries" / script, tmp_path)
    assert done.returncode == 0, done.stderr
    assert re.search("^0 errors.* on GPU 0, .* on GPU 1", done.stderr, re.MULTILINE)


def test_a_script_keeps_its_arguments_and_a_stray_tensor_gets_one_finding(tmp_path):
    source = "import sys, torch\nprint(sys.argv[1:])\ntorch.ones(2).cuda() + torch.ones(2)\n"
    (tmp_path / "mixes.py").write_text(source)
    done = run(tmp_path, "mixes.py", "--gpus", "9", "-m", "x")
    assert (done.returncode, done.stdout) == (1, "['--gpus', '9', '-m', 'x']\n")
    assert done.stderr.startswith("mixes.py:3: error [device_mix]")
    assert len(done.stderr.splitlines()) < 8


def test_a_child_may_enter_again_and_keeps_its_own_sitecustomize(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('customised')")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}")
    child = """from devicesafe import rehearsal
import torch
print(torch.cuda.device_count())
with rehearsal(3):
    print(torch.ones(1).cuda(2).device)"""
    before = os.environ["PYTHONPATH"]
    with rehearsal(3):
        printed = subprocess.check_output([sys.executable, "-c", child], text=True)
    assert printed.split() == ["customised", "3", "cuda:2"]
    assert os.environ["PYTHONPATH"] == before
