"""Applies `trainer.deterministic` and `trainer.tf32`, which limit CUDA's choice of kernels."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

import torch

from ..config.schema import TrainerConfig
from ..errors import InputError

NO_DETERMINISTIC_KERNEL = r"([^\n:]+?) does not have a deterministic implementation"
CUDNN: Any = torch.backends.cudnn
BACKENDS = [torch.backends.cuda.matmul, CUDNN.conv, CUDNN.rnn]


@contextlib.contextmanager
def cuda_numerics(settings: TrainerConfig) -> Iterator[None]:
    """Sets up cuBLAS and TF32, and explains an op that has no deterministic kernel.

    Enter it before anything runs on a GPU. The Trainer turns on deterministic mode itself.
    """
    if settings.deterministic:  # cuBLAS reads it once
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    with contextlib.ExitStack() as stack:
        if settings.tf32 is not None:
            stack.callback(_set_precisions, *(backend.fp32_precision for backend in BACKENDS))
            _set_precisions(*["tf32" if settings.tf32 else "ieee"] * len(BACKENDS))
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


def _set_precisions(products: str, convolutions: str, rnns: str) -> None:
    # torch raises when any code reads one of these older flags while it contradicts the new ones.
    torch.backends.cuda.matmul.allow_tf32 = products == "tf32"
    CUDNN.allow_tf32 = convolutions == "tf32"
    for backend, precision in zip(BACKENDS, (products, convolutions, rnns), strict=True):
        backend.fp32_precision = precision
