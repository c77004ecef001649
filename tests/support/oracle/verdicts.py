"""Collects the verdicts of CUDA or of virtual GPUs, by subject, sample and variant."""

import contextlib
import functools
import json
import lzma
import os
import re
from pathlib import Path

import torch

from . import probes, samples, variants

RECORDED = Path(__file__).parents[2] / "cuda/verdicts.json.xz"
TWO_GPUS = variants.Devices("cuda:1", "cuda:0")  # so that the current GPU is the wrong one
NEEDS_TWO = re.compile(r"cuda:1|\(1\)|:2\]|device_ids=\[1\]")
# Errors that come from the null driver's meaningless values, or from the libraries that it lacks.
NO_VERDICT = re.compile(
    r"out of memory|alloc_cpu|libcuda\.so|[Tt]riton|CU(FFT|SOLVER|SPARSE)_|lwork|info == 0"
    r"|infs or NaNs|can ?not be negative|Expected all rows of lengths|position_iter"
    r"|division by zero|is out of bounds for dimension|non-empty list of Tensors|Index to scalar"
    r"|_LinAlgError|specified up to multiplication|device-side assert|Ran out of input"
)


def subjects(stride, only, with_probes):
    found = dict(list(samples.subjects().items())[::stride])
    found |= probes.sections() if with_probes else {}
    return {name: found[name] for name in only or found}


def of_cuda(name, subject):
    """None for a run that gets no verdict. With a single real GPU, what needs two is left out."""
    two = torch.cuda.device_count() > 1
    if name.startswith(probes.PREFIX):
        lines = (line for line in subject if two or not NEEDS_TWO.search(line))
        return {line: {"plain": _unless_unsound(*probes.verdict(line))} for line in lines}
    devices = TWO_GPUS if two else variants.Devices("cuda:0", None)
    found = {}
    with samples.quick_seeding():
        for sample in list(subject()):
            runs = variants.variants(sample, devices)
            found[sample.key] = {
                run: _unless_unsound(*variants.verdict(sample, run, devices)) for run in runs
            }
    return found


def of_simulator(file, name, subject):
    """The verdict and the message for each of CUDA's verdicts in `file` that this torch can run."""
    from devicesafe import virtual_gpus

    cuda = read(file)
    wanted = {
        key: [run for run, verdict in row.items() if verdict is not None]
        for key, row in (cuda["verdicts"].get(name) or {}).items()
    }
    torch._C._set_cudnn_enabled(cuda["cudnn"])  # it is off on the null driver
    if name.startswith(probes.PREFIX):
        with virtual_gpus(cuda["gpus"]):
            return {line: {"plain": probes.verdict(line)} for line in subject if wanted.get(line)}
    with samples.quick_seeding():
        made = {sample.key: sample for sample in subject()}
        with virtual_gpus(2), _as_asked():
            return {
                key: {run: variants.verdict(made[key], run, TWO_GPUS) for run in wanted[key]}
                for key in made.keys() & wanted
            }


def _as_asked():
    """With ORACLE_SHAPES_ONLY, every result of more than two numbers goes without values."""
    from devicesafe.simulator.shapes.session import shapes_only
    from thresholds import lower_the_threshold

    if not os.environ.get("ORACLE_SHAPES_ONLY"):
        return contextlib.nullcontext()
    lower_the_threshold(3)
    return shapes_only()


def _unless_unsound(verdict, message):
    return None if NO_VERDICT.search(message) else verdict


@functools.cache
def read(file):
    return json.loads(lzma.decompress(Path(file).read_bytes()))


def write(verdicts, file):
    machine = {"gpus": torch.cuda.device_count(), "cudnn": torch.backends.cudnn.enabled}
    text = json.dumps({"torch": torch.__version__, **machine, "verdicts": verdicts})
    Path(file).write_bytes(lzma.compress(text.encode(), preset=9))
