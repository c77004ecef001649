"""The rules against torch's own samples for each op and module."""

import pytest

# CUDA refuses these too: it has no such kernel, or wants the split points on the CPU.
REFUSED = {"histogram", "histogramdd", "tensor_split"}
# These take only a shape, a number or indices from the other operand, or move it themselves.
MAY_MIX = {
    *("broadcast_tensors", "expand_as", "reshape_as", "resize_as_", "view_as", "narrow", "to"),
    *("index_put", "nn.functional.ctc_loss", "nn.CTCLoss"),
}


@pytest.mark.parametrize("stride", [pytest.param(1, marks=pytest.mark.exhaustive), 12])
def test_ops_run_on_one_gpu_and_refuse_two(verdicts, stride):
    samples = verdicts("op_verdicts.py", "virtual", "cuda:1", "cuda:0", stride)
    ran = [sample for sample in samples if "error" not in sample]

    def names(condition):
        return {sample["name"] for sample in ran if condition(sample)}

    assert len(names(bool)) > 700 / stride
    assert {sample["name"] for sample in samples if "error" in sample} <= REFUSED
    assert names(lambda s: s["placed"] and set(s["devices"]) - {"cuda:1"}) <= {"to"}
    assert not names(lambda s: not s["equal"] and "empty" not in s["name"])
    assert names(lambda s: s["accepts"] and not s["empty"]) <= MAY_MIX
