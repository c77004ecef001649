"""Compares the simulator's verdicts with a real GPU's. Each failure lists where they disagree."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from oracle import comparison

CASE_VERDICTS = Path(__file__).parents[1] / "scripts/case_verdicts.py"


@pytest.fixture
def gpus():
    """`make test-gpu` fails without a GPU, so that it cannot be taken for a pass."""
    if not torch.cuda.is_available():
        stop = pytest.fail if os.environ.get("REQUIRE_GPU") else pytest.skip
        stop("needs a real CUDA GPU to compare with, and there is none")
    return torch.cuda.device_count()


def run_bug_cases(kind, gpus, folder):
    """Whether each bug case raises, on "virtual" or on "real" GPUs."""
    file = folder / f"{kind}.json"
    subprocess.run([sys.executable, CASE_VERDICTS, kind, str(gpus), file], check=True)
    return json.loads(file.read_text())


@pytest.mark.exhaustive
def test_ops_agree_with_cuda(gpus, tmp_path):
    comparison.oracle("record", tmp_path / "cuda.xz")
    found = comparison.compare(tmp_path / "cuda.xz", tmp_path)
    print(found)
    assert found.unexplained == []
    assert found.agreement >= comparison.TARGET


@pytest.mark.exhaustive
def test_bug_cases_agree_with_cuda(gpus, tmp_path):
    assert run_bug_cases("virtual", gpus, tmp_path) == run_bug_cases("real", gpus, tmp_path)


@pytest.mark.exhaustive
def test_the_virtual_half_of_the_comparison(tmp_path):
    raised = run_bug_cases("virtual", 2, tmp_path)
    assert not [name for name in raised if ":Fixed" in name and raised[name]]
    assert not raised["forum_gradient_filters:Broken cuda:0"]
    assert raised["forum_gradient_filters:Broken data_parallel"]
