"""A virtual GPU's peak memory against that of CUDA's own allocator, live."""

import json
import sys

import pytest
import torch

from rendering import REPO
from running import python, run

WORKLOADS = REPO / "tests/support/peak_memory.py"
MIB = 2**20
# An A100's workspace. Before torch 2.16, forward's thread and backward's each kept one for good.
CUBLAS = (8 + 1 / 8) * MIB * (1 if torch.__version__ >= (2, 16) else 2)


@pytest.mark.parametrize("family", ["mlp", "transformer", "convolutional"])
def test_the_peak_is_near_the_allocators(null_gpus, family):
    real = json.loads(run([sys.executable, WORKLOADS, family], env=null_gpus).stdout)
    found = json.loads(run(python("run", WORKLOADS, family, package="devicesafe")).stdout)
    assert len(real) >= 8
    assert min(real.values()) >= 190 * MIB
    for name, peak in real.items():  # the manual allows 8 MiB for other kernels' scratch memory
        assert -MIB < peak - found[name] < CUBLAS + 8 * MIB, name
