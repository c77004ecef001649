"""The simulator against the verdicts that torch's CUDA build gave on the null driver."""

import json

import pytest

from oracle import comparison, verdicts


def test_every_probe_and_some_ops_agree_with_cuda(tmp_path):
    found = comparison.compare(verdicts.RECORDED, tmp_path, stride=16)
    assert found.unexplained == []
    assert found.runs > 2500


@pytest.mark.exhaustive
def test_all_ops_and_modules_agree_with_cuda(tmp_path):
    found = comparison.compare(verdicts.RECORDED, tmp_path)
    print(found)
    assert found.unexplained == []
    assert found.runs > 40_000
    assert found.agreement >= comparison.TARGET or not found.is_same_release


@pytest.mark.exhaustive
def test_values_and_gradients_are_the_cpus(tmp_path):
    comparison.oracle("values", tmp_path / "values.json")
    compared = 0
    for op, (count, differing) in json.loads((tmp_path / "values.json").read_text()).items():
        assert differing == [], op
        compared += count
    assert compared > 3000


@pytest.mark.exhaustive
def test_ops_on_shapes_alone_agree_with_cuda(tmp_path, monkeypatch):
    monkeypatch.setenv("ORACLE_SHAPES_ONLY", "1")
    found = comparison.compare(verdicts.RECORDED, tmp_path)
    print(found)
    assert found.runs > 40_000
    assert found.agreement >= 0.97
