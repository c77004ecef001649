"""Runs torch's own op and module samples on a GPU, and writes what happened to each as JSON.

    op_verdicts.py (virtual | real) GPU OTHER_DEVICE STRIDE OUT.json

Each sample runs with all operands on GPU, then with one operand at a time on OTHER_DEVICE.
This is a script because importing torch's test suite changes global settings.
"""

import contextlib
import itertools
import json
import sys
import warnings
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map_only

from demo.devicesafe import virtual_gpus


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def samples(stride):
    """Yields a name, a function from a device to a callable, and the callable's arguments."""
    for op in op_db[::stride]:
        dtype = torch.float32 if torch.float32 in op.supported_dtypes("cpu") else torch.int64
        if dtype in op.supported_dtypes("cpu"):
            grad = op.supports_autograd and dtype.is_floating_point
            # A list, since some generators change a sample after they have yielded it.
            made = list(itertools.islice(op.sample_inputs("cpu", dtype, requires_grad=grad), 24))
            for s in made[::3]:
                yield op.full_name, lambda _, op=op: op.op, ((s.input, *s.args), s.kwargs)
    for info in module_db[::stride]:
        options = {"device": "cpu", "dtype": torch.float32, "requires_grad": True, "training": True}
        for s in list(info.module_inputs_func(info, **options))[:6:2]:

            def build(device, kind=info.module_cls, given=s.constructor_input):
                return kind(*given.args, **given.kwargs).to(device)

            if s.forward_input:
                yield info.name, build, (s.forward_input.args, s.forward_input.kwargs)


def run(build, call, device, odd=None, odd_device=None):
    """The outputs and gradients, with operand number `odd` on `odd_device`."""
    numbers = itertools.count()

    def place(tensor):
        target = odd_device if next(numbers) == odd else device
        return tensor.detach().to(target, copy=True).requires_grad_(tensor.requires_grad)

    args, kwargs = tree_map_only(torch.Tensor, place, call)
    if "device" in kwargs:
        kwargs = {**kwargs, "device": device}
    torch.manual_seed(0)
    outputs = tensors(build(device)(*args, **kwargs))
    leaves = [t for t in tensors((args, kwargs)) if t.requires_grad]
    roots = [t for t in outputs if t.requires_grad and t.layout == torch.strided]
    if odd is None and leaves and roots:
        seeds = [torch.ones_like(root) for root in roots]
        outputs += tensors(torch.autograd.grad(roots, leaves, seeds, allow_unused=True))
    return outputs


def judge(build, call, expected, gpu, other):
    try:
        results = run(build, call, gpu)
    except Exception as error:
        return {"error": repr(error)[:200]}
    verdict = {"devices": sorted({str(t.device) for t in results}), "accepts": [], "equal": True}
    try:
        torch.testing.assert_close([t.cpu() for t in results], expected, equal_nan=True)
    except AssertionError:
        verdict["equal"] = False
    operands = tensors(call)
    verdict["placed"] = bool(operands) or "device" in call[1]
    verdict["empty"] = any(t.numel() == 0 for t in operands)
    for odd in range(min(len(operands), 4) if len(operands) > 1 else 0):
        with contextlib.suppress(Exception):
            run(build, call, gpu, odd, other)
            verdict["accepts"].append(odd)
    return verdict


def main(kind, gpu, other, stride, out):
    warnings.simplefilter("ignore")
    runnable = []
    for name, build, call in samples(int(stride)):
        with contextlib.suppress(Exception):  # a sample that the CPU refuses proves nothing
            runnable.append((name, build, call, [t.clone() for t in run(build, call, "cpu")]))
    with virtual_gpus(2) if kind == "virtual" else contextlib.nullcontext():
        verdicts = [{"name": name, **judge(*sample, gpu, other)} for name, *sample in runnable]
    Path(out).write_text(json.dumps(verdicts))


if __name__ == "__main__":
    main(*sys.argv[1:])
