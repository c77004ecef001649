"""What torch's CUDA code accepts, op by op. An in-place op goes by the name of its plain form.

cuda_rules.json is generated from a CUDA build of torch, by `make cuda-rules` in the template.
"""

import json
from pathlib import Path

import torch

_RULES = json.loads(Path(__file__).with_name("cuda_rules.json").read_text())


def _words(table: str) -> dict[str, list[str]]:
    return {key: row.split() for key, row in _RULES[table].items()}


def _dtypes(table: str) -> dict[str, set[torch.dtype]]:
    return {
        op: {getattr(torch, name) for name in row if hasattr(torch, name)}
        for op, row in _words(table).items()
    }


AUTOCAST = _words("autocast")  # the ops under each policy
ANY_DEVICE = set(_RULES["any_device"])  # ops whose other operands may be on any device
CPU_ONLY = set(_RULES["cpu_only"])
CPU_SCALARS = _words("cpu_scalars")  # the arguments that may be CPU tensors with no dimensions
MISSING_DTYPES = _dtypes("missing_dtypes")
EXTRA_DTYPES = _dtypes("extra_dtypes")  # CUDA has a kernel, and the CPU has none
REFUSED_MIXES = _words("refused_mixes")  # by op: "argument:dtype" pairs that CUDA refuses
NONDETERMINISTIC: dict[str, str] = _RULES["nondeterministic"]  # with the name in torch's message
