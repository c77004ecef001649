"""A name that a later torch drops takes nothing down with it but its own feature."""

import json
import sys
from pathlib import Path

import pytest
import torch

from devicesafe import CannotSimulate, virtual_gpus
from running import run

HIDE_NAMES = Path(__file__).parents[1] / "scripts/hide_names.py"


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="each name is hidden in a forked process")
def test_each_patched_name_may_go():
    outcomes = json.loads(run([sys.executable, HIDE_NAMES, "1"], timeout=1800).stdout)
    refused = {path: text for path, text in outcomes.items() if text.startswith("refused")}
    others = {path: text for path, text in outcomes.items() if path not in refused}
    assert {path: text for path, text in others.items() if text not in ("fine", "not hidden")} == {}
    assert list(others.values()).count("fine") > 50
    assert "torch.autograd:_engine_run_backward" in refused
    for path, text in refused.items():
        assert f"lacks {path.replace(':', '.')}" in text


def test_a_feature_is_refused_where_it_would_run_unchecked(monkeypatch):
    """A renamed function is no longer called by its old name, so a patch of it would be silent."""
    real = torch.autograd._engine_run_backward
    monkeypatch.delattr(torch.autograd, "_engine_run_backward")
    monkeypatch.setattr(torch.autograd, "backward", lambda loss, *args, **kwargs: real)
    with virtual_gpus(1):
        loss = torch.ones(1, device="cuda", requires_grad=True).sum()
        with pytest.raises(CannotSimulate, match=r"lacks torch\.autograd\._engine_run_backward"):
            loss.backward()


def test_a_private_function_that_we_only_call_is_missed_when_it_is_needed(monkeypatch):
    monkeypatch.delattr(torch, "_safe_softmax")
    with virtual_gpus(1):
        query = torch.ones(1, 1, 4, 8, device="cuda", dtype=torch.float16)
        with pytest.raises(CannotSimulate, match="_safe_softmax"):
            torch.nn.functional.scaled_dot_product_attention(query, query, query, dropout_p=0.5)


def test_a_missing_module_is_left_alone(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.nested._internal.ops", None)  # its import then fails
    monkeypatch.setitem(sys.modules, "torch.cuda.nvtx", None)
    with virtual_gpus(1):
        assert torch.ones(1, device="cuda").is_cuda
