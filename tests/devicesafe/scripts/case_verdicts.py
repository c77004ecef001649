"""Trains each bug case for two steps with no checker, and writes whether it raised as JSON.

case_verdicts.py (virtual | real) GPUS OUT.json
"""

import contextlib
import json
import runpy
import sys
import warnings
from pathlib import Path

import torch

from devicesafe import virtual_gpus


def raises(file, name, device, parallel):
    torch.manual_seed(0)
    case = runpy.run_path(str(file))  # anew each time, to empty its global caches
    try:
        module = case[name]().to(device)
        call = torch.nn.DataParallel(module) if parallel else module
        for _ in range(2):
            output = call(*(tensor.to(device) for tensor in case["inputs"]()))
            output = output[0] if isinstance(output, tuple) else output
            if getattr(output, "requires_grad", False):
                output.sum().backward()
    except Exception:
        return True
    return False


def main(kind, gpus, out):
    warnings.simplefilter("ignore")
    settings = {"cuda:0": ("cuda:0", False)}
    if int(gpus) > 1:
        settings |= {"cuda:1": ("cuda:1", False), "data_parallel": ("cuda:0", True)}
    with virtual_gpus(int(gpus)) if kind == "virtual" else contextlib.nullcontext():
        verdicts = {
            f"{file.stem}:{name} {label}": raises(file, name, *setting)
            for file in sorted(Path(__file__).parents[1].glob("cases/*.py"))
            for name in ("Broken", "Fixed")
            if f"class {name}" in file.read_text()
            for label, setting in settings.items()
        }
    Path(out).write_text(json.dumps(verdicts))


if __name__ == "__main__":
    main(*sys.argv[1:])
