"""What mixed precision costs on a virtual GPU."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

from demo import load_config
from devicesafe import virtual_gpus
from devicesafe.engine.config import build

from .timing import Row, ratio, seconds, take_turns

PRECISIONS = {"float32": None, "float16": torch.float16, "bfloat16": torch.bfloat16}


def run() -> Iterator[Row]:
    transformer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0, batch_first=True)
    default = build(load_config("configs/default.yaml").model, "model")
    workloads = {
        "the default network": (default, torch.rand(16, 3, 64, 64)),
        "a transformer layer": (transformer, torch.rand(16, 128, 256)),
    }
    for name, (model, batch) in workloads.items():
        with virtual_gpus(1):
            step = partial(seconds, _step, model.cuda(), batch.cuda())
            times = take_turns({key: partial(step, to) for key, to in PRECISIONS.items()}, 9)
        costs = (ratio(times[key], times["float32"]) for key in ("float16", "bfloat16"))
        result = "; ".join(f"{cost:.1f}x" for cost in costs)
        measure = f"A step of {name} on a virtual GPU under autocast: float16; bfloat16"
        yield Row(measure, "The same in float32", result, "4x")


def _step(model: nn.Module, batch: torch.Tensor, dtype: torch.dtype | None) -> None:
    with torch.autocast("cuda", dtype, enabled=dtype is not None):
        loss = model(batch).square().mean()
    (1024 * loss).backward()  # scaled, as a GradScaler would
