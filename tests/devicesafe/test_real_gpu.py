"""Compares the simulator's verdicts with CUDA's. Each failure lists where they disagree."""

import pytest
import torch

GPUS = torch.cuda.device_count()
needs_gpu = pytest.mark.skipif(not GPUS, reason="needs a real CUDA GPU to compare with")


@needs_gpu
@pytest.mark.parametrize("other", ["cpu", "cuda:1"][: max(GPUS, 1)])
def test_ops_agree_with_cuda(verdicts, other):
    def placement(kind):
        samples = verdicts("op_verdicts.py", kind, "cuda:0", other, 1)
        return [(s["name"], s.get("devices", "raises"), s.get("accepts")) for s in samples]

    pairs = zip(placement("virtual"), placement("real"), strict=True)
    assert [{"virtual": ours, "real": theirs} for ours, theirs in pairs if ours != theirs] == []


@needs_gpu
def test_bug_cases_agree_with_cuda(verdicts):
    assert verdicts("case_verdicts.py", "virtual", GPUS) == verdicts(
        "case_verdicts.py", "real", GPUS
    )


def test_the_virtual_half_of_the_comparison(verdicts):
    raised = verdicts("case_verdicts.py", "virtual", 2)
    assert not [name for name in raised if ":Fixed" in name and raised[name]]
    assert not raised["forum_gradient_filters:Broken cuda:0"]
    assert raised["forum_gradient_filters:Broken data_parallel"]
