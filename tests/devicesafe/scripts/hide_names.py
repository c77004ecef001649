"""Hides each name that devicesafe patches, in turn, and prints what then goes wrong as JSON.

hide_names.py STRIDE

Each name is deleted in a forked process, before devicesafe is imported there. The stride thins out
only the many names of the CUDA driver and of torch.cuda.
"""

import importlib
import io
import json
import multiprocessing
import pkgutil
import re
import sys
import traceback
import warnings

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

NUMEROUS = ("torch._C:_cuda_", "torch._C:_accelerator_", "torch._C:_nccl_", "torch.cuda")


def patched_names():
    """The paths that a watched simulation replaces, and the modules of torch that it imports."""
    from devicesafe.detectors import make_probes
    from devicesafe.internals import find
    from devicesafe.simulator.patches import load_patches
    from devicesafe.watching.ranks import RankProbe

    paths = [path for path in load_patches() if find(path) is not None]
    for probe in (RankProbe(), *make_probes()):
        for method in vars(type(probe)).values():
            paths += getattr(method, "targets", ())
    modules = [name for name in sys.modules if name.startswith(("torch.", "triton."))]
    return [path for path in dict.fromkeys(paths) if path.startswith("torch")], modules


def holder_and_name(path):
    module, _, attributes = path.partition(":")
    parent, _, name = attributes.rpartition(".")
    return pkgutil.resolve_name(f"{module}:{parent}"), name


def use_many_features():
    model = nn.DataParallel(nn.Linear(4, 4).cuda())
    optimizer = torch.optim.Adam(model.parameters())
    for batch in torch.utils.data.DataLoader(torch.ones(4, 4), 2):
        with torch.autocast("cuda"):
            model(batch.cuda()).sum().backward()
        optimizer.step()
    checkpoint(model.module, batch.cuda(), use_reentrant=False).sum().backward()
    torch.save(model.state_dict(), file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()))["module.bias"].is_cuda


def outcome_without(path):
    try:
        holder, name = holder_and_name(path)
        delattr(holder, name)
    except (AttributeError, TypeError, ImportError):  # it belongs to a base class, or to C++
        return "not hidden"
    is_inherited = hasattr(holder, name)
    try:
        from devicesafe import CannotSimulate, DeviceError, watch

        with watch(2):
            total = torch.ones(2, device="cuda:1") + 1
            assert (total.tolist(), str(total.device)) == ([2, 2], "cuda:1")
            try:
                total + torch.ones(2)
                return "a mix of devices is accepted"
            except DeviceError:
                pass
            if not re.match("_[a-zA-Z]", name):  # torch's own code needs its public names
                is_back = hasattr(holder, name) and not is_inherited and name[0] != "_"
                return "it was put back" if is_back else "fine"
            try:
                use_many_features()
            except CannotSimulate as refusal:
                return f"refused: {refusal}"
        return "fine" if hasattr(holder, name) == is_inherited else "it was left behind"
    except Exception:
        return traceback.format_exc()


def in_a_fork(function, *arguments):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(function, arguments).get(timeout=60)


def main(stride):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    paths, modules = in_a_fork(patched_names)
    for module in ("torch._dynamo", *modules):  # torch's modules use these names as they load
        if module not in sys.modules:
            importlib.import_module(module)
    numerous = [path for path in paths if path.startswith(NUMEROUS)]
    chosen = [path for path in paths if path not in numerous] + numerous[::stride]
    print(json.dumps({path: in_a_fork(outcome_without, path) for path in chosen}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
