"""In the precision and the determinism that a check is asked for, a fault is an error."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from devicesafe import BadInput, check
from devicesafe.__main__ import main

ONE_GPU = ["data_parallel", "ddp", "dtype"]


class Then(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(6, 6), function
        self.register_buffer("gain", torch.ones(6))

    def forward(self, x):
        return self.function(self, self.layer(x)) + 1


def findings(function, skip=ONE_GPU, **mode):
    return check(lambda: Then(function), lambda: torch.randn(8, 6), skip=skip, **mode).findings


def cross_entropy(module, h):
    return F.binary_cross_entropy(h.sigmoid(), torch.ones_like(h))


def assigns_a_softmax(module, h):
    h[h[:, 0].argsort()] = h.softmax(-1)
    return h


def masks(module, h):
    return h.masked_fill(h > 0, -1e9)


def overflows(module, h):
    large = (h * 1000) * (h * 1000)
    return large / large.amax()


def transforms(module, h):
    return torch.fft.rfft(h).abs()


def inverts(module, h):
    return torch.linalg.det(h[:, :4].view(-1, 2, 2))


def multiplies_by_float32(module, h):
    matrix = torch.eye(6, device=h.device, dtype=torch.float32)
    return h @ matrix


def normalises(module, h):
    return F.layer_norm(h, (6,), module.gain.float())


def pools(module, h):
    pooled = F.adaptive_avg_pool2d(h.view(-1, 1, 2, 3), (2, 2))
    return pooled.exp()


def puts(module, h):
    return h.put(h.new_zeros(2).long(), h.new_ones(2))


@pytest.mark.parametrize(
    ("function", "mode", "kind", "advice"),
    [
        (cross_entropy, {"precision": "bf16-mixed"}, "autocast", "with_logits"),
        (assigns_a_softmax, {"precision": "16-mixed"}, "autocast", "one dtype"),
        (masks, {"precision": "16-mixed"}, "overflow", "finfo"),
        (overflows, {"precision": "16-mixed"}, "not_finite", "float32"),
        (transforms, {"precision": "16-mixed"}, "fft_size", "power of two"),
        (inverts, {"precision": "bf16-mixed"}, "no_kernel", ".float()"),
        (multiplies_by_float32, {"precision": "bf16-true"}, "dtype_mix", "dtype=x.dtype"),
        (normalises, {"precision": "bf16-true"}, "dtype_mix", "dtype"),
        (pools, {"deterministic": True}, "deterministic", "only warn"),
        (puts, {"deterministic": True, "precision": "64-true"}, "deterministic", "only warn"),
    ],
)
def test_a_fault_of_the_mode_is_an_error_on_its_line(function, mode, kind, advice):
    (found,) = findings(function, **mode)
    assert (found.severity, found.kind) == ("error", kind), found
    assert (found.file, found.line) == (__file__, function.__code__.co_firstlineno + 1)
    assert advice in found.fix


@pytest.mark.parametrize("function", [assigns_a_softmax, pools])
def test_it_is_no_error_in_another_mode(function):
    assert findings(function) == []


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])
def test_a_fault_that_float32_shares_is_not_blamed_on_the_mode(precision):
    (found,) = findings(lambda module, h: h.view(7), precision=precision, deterministic=True)
    assert found.kind == "cpu_failure"


def test_a_true_precision_sets_the_default_dtype_as_lightning_does():
    assert findings(lambda module, h: h @ torch.eye(6, device=h.device), precision="64-true") == []


def test_replicas_keep_the_dtype_of_autocast():
    assert findings(masks, skip=["ddp"], precision="bf16-mixed") == []


def test_inputs_without_gradients_need_no_backward_kernel():
    def resizes_first():
        return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Linear(2, 2))

    report = check(resizes_first, lambda: torch.randn(4, 1, 3, 3), skip=ONE_GPU, deterministic=True)
    assert report.findings == []


@pytest.mark.parametrize(
    ("flag", "function", "kind"),
    [("--precision=16-mixed", "masks", "overflow"), ("--deterministic", "pools", "deterministic")],
)
def test_the_command_line_takes_the_mode(flag, function, kind, capfd):
    command = ["check", f"{__file__}:named", function, "--inputs", "torch:randn(8, 6)", "--json"]
    assert main([*command, flag, *(f"--skip={setting}" for setting in ONE_GPU)]) == 1
    assert [found["kind"] for found in json.loads(capfd.readouterr().out)["findings"]] == [kind]


def named(function):
    return Then(globals()[function])


@pytest.mark.parametrize("mode", [{"precision": torch.float16}, {"deterministic": "warn"}])
def test_an_unknown_mode_is_refused(mode):
    with pytest.raises(BadInput, match=next(iter(mode))):
        findings(masks, **mode)
