"""Applies `trainer.deterministic` and `trainer.tf32`, which limit CUDA's choice of kernels."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

import torch

from ....failures import InputError
from ...config.schema import TrainerConfig

NO_DETERMINISTIC_KERNEL = r"([^\n:]+?) does not have a deterministic implementation"
BACKENDS: Any = torch.backends
SWITCHES = [BACKENDS.cuda.matmul, BACKENDS.cudnn.conv, BACKENDS.cudnn.rnn, BACKENDS.mkldnn.matmul]


@contextlib.contextmanager
def cuda_numerics(settings: TrainerConfig) -> Iterator[None]:
    """Sets up cuBLAS and TF32, and explains an op that has no deterministic kernel.

    Enter it before anything runs on a GPU. The Trainer turns on deterministic mode itself.
    """
    if settings.deterministic:  # cuBLAS reads it once
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    with contextlib.ExitStack() as stack:
        if settings.tf32 is not None:
            stack.callback(_set_precisions, [switch.fp32_precision for switch in SWITCHES])
            on_gpu = "tf32" if settings.tf32 else "ieee"
            _set_precisions([on_gpu, on_gpu, on_gpu, "ieee"])
        try:
            yield
        except RuntimeError as error:
            found = re.search(NO_DETERMINISTIC_KERNEL, str(error))
            if not (found and settings.deterministic is True):
                raise
            raise InputError(
                f"{found[1].strip()} has no deterministic kernel. Replace that op, or set "
                "trainer.deterministic=warn, with which a resumed run may differ by rounding."
            ) from None


def _set_precisions(precisions: list[str]) -> None:
    """Sets each of SWITCHES, and torch's older flags: reading one that contradicts them raises."""
    products, convolutions, _, cpu_products = precisions
    level = "high" if products == "tf32" else "highest"
    torch.set_float32_matmul_precision("medium" if cpu_products == "bf16" else level)
    BACKENDS.cudnn.allow_tf32 = convolutions == "tf32"
    for switch, precision in zip(SWITCHES, precisions, strict=True):
        switch.fp32_precision = precision
