"""Whether a virtual GPU computes what the CPU does."""

import contextlib

import torch

from . import samples, variants


@samples.quick_seeding()
def differing(name, subject):
    """How many of the subject's samples were compared, and the keys of those that differ."""
    from devicesafe import DeviceError, virtual_gpus

    expected = []
    for sample in list(subject(6, 0)):
        with contextlib.suppress(Exception):  # a sample that the CPU refuses proves nothing
            expected.append((sample, _results(sample, "cpu")))
    compared, keys = 0, []
    with virtual_gpus(2):
        for sample, on_cpu in expected:
            drawn = torch.cuda.default_generators[1].get_offset()
            with contextlib.suppress(DeviceError):  # the verdicts judge what is refused
                on_gpu = [tensor.cpu() for tensor in _results(sample, "cuda:1")]
                if torch.cuda.default_generators[1].get_offset() == drawn and "empty" not in name:
                    compared += 1
                    keys += [] if _same(on_gpu, on_cpu) else [sample.key]
    return compared, keys


def _results(sample, device):
    leaves, outputs = variants.forward(sample, "plain", variants.Devices(device, None))
    return [t.clone() for t in (*outputs, *samples.tensors(variants.backward(leaves, outputs)))]


def _same(ours, theirs):
    try:
        torch.testing.assert_close(ours, theirs, equal_nan=True)
    except AssertionError:
        return False
    return True
