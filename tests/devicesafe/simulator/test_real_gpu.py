"""Compares the simulator's verdicts with a real GPU's. Each failure lists where they disagree."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from oracle import comparison

CASE_VERDICTS = Path(__file__).parents[1] / "scripts/case_verdicts.py"
STRIDE = int(os.environ.get("STRIDE", 16))  # every probe is compared, and every such op


def run_bug_cases(kind, gpus, folder):
    """Whether each bug case raises, on "virtual" or on "real" GPUs."""
    file = folder / f"{kind}.json"
    subprocess.run([sys.executable, CASE_VERDICTS, kind, str(gpus), file], check=True)
    return json.loads(file.read_text())


@pytest.mark.exhaustive
def test_ops_agree_with_cuda(real_gpus, tmp_path):
    comparison.oracle("record", tmp_path / "cuda.xz", "--stride", STRIDE)
    found = comparison.compare(tmp_path / "cuda.xz", tmp_path, STRIDE)
    print(found)
    assert found.unexplained == []
    assert found.runs > 30_000 / STRIDE


@pytest.mark.exhaustive
def test_bug_cases_agree_with_cuda(real_gpus, tmp_path):
    virtual, real = (run_bug_cases(kind, real_gpus, tmp_path) for kind in ("virtual", "real"))
    assert virtual == real


@pytest.mark.exhaustive
def test_the_virtual_half_of_the_comparison(tmp_path):
    raised = run_bug_cases("virtual", 2, tmp_path)
    assert not [name for name in raised if ":Fixed" in name and raised[name]]
    assert not raised["forum_gradient_filters:Broken cuda:0"]
    assert raised["forum_gradient_filters:Broken data_parallel"]
