"""The simulator and its tables against torch's CUDA build, live."""

import json
from pathlib import Path

import pytest
import torch

from devicesafe.simulator.ops import tables
from oracle import comparison


def test_the_simulator_agrees_with_cuda(null_gpus, tmp_path):
    comparison.oracle("record", tmp_path / "cuda.xz", env=null_gpus)
    found = comparison.compare(tmp_path / "cuda.xz", tmp_path)
    print(found)
    assert found.unexplained == []
    assert found.runs > 40_000
    assert found.agreement >= comparison.TARGET


def test_the_tables_are_what_cuda_gives(null_gpus, tmp_path):
    shipped = json.loads(Path(tables.__file__).with_name("cuda_rules.json").read_text())
    if shipped["torch"] != torch.__version__:
        pytest.skip(f"the tables are from torch {shipped['torch']}")
    comparison.oracle("rules", tmp_path / "rules.json", env=null_gpus)
    assert json.loads((tmp_path / "rules.json").read_text()) == shipped, "run `make cuda-rules`"
