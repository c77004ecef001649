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


@contextlib.contextmanager
def cuda_numerics(settings: TrainerConfig) -> Iterator[None]:
    """Sets up cuBLAS and TF32, and explains an op that has no deterministic kernel.

    Enter it before anything runs on a GPU. The Trainer turns on deterministic mode itself.
    """
    if settings.deterministic:  # cuBLAS reads it once
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    with contextlib.ExitStack() as stack:
        if settings.tf32 is not None:
            backends: list[Any] = [torch.backends.cudnn, torch.backends.cuda.matmul]
            for backend in backends:
                stack.callback(setattr, backend, "allow_tf32", backend.allow_tf32)
                backend.allow_tf32 = settings.tf32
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
