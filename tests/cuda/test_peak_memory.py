"""A virtual GPU's peak memory against that of CUDA's own allocator, live."""

import json
import sys

import pytest

from rendering import REPO
from running import python, run

WORKLOADS = REPO / "tests/support/peak_memory.py"
CUBLAS = 2 * (8 * 2**20 + 128 * 2**10)  # an A100's workspace, for forward's thread and backward's


@pytest.mark.parametrize("family", ["mlp", "transformer", "convolutional"])
def test_the_peak_is_near_the_allocators(null_gpus, family):
    real = json.loads(run([sys.executable, WORKLOADS, family], env=null_gpus).stdout)
    found = json.loads(run(python("run", WORKLOADS, family, package="demo.devicesafe")).stdout)
    assert len(real) >= 8
    assert min(real.values()) >= 200 * 2**20
    assert found == pytest.approx(real, rel=0.15)
    assert {name: peak + CUBLAS for name, peak in found.items()} == pytest.approx(real, rel=0.03)
