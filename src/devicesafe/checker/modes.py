"""The precision and the determinism that every run of a check uses."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Mode:
    weights: torch.dtype | None = None  # also the inputs' dtype, and the default dtype in forward
    autocast: torch.dtype | None = None
    deterministic: bool = False

    @property
    def dtype(self) -> torch.dtype | None:
        return self.weights or self.autocast

    def autocasting(self) -> contextlib.AbstractContextManager:
        return torch.autocast("cuda", self.autocast) if self.autocast else contextlib.nullcontext()

    @contextlib.contextmanager
    def in_forward(self) -> Iterator[None]:
        before = torch.get_default_dtype()
        torch.set_default_dtype(self.weights or before)
        try:
            with self.autocasting():
                yield
        finally:
            torch.set_default_dtype(before)


# Lightning's names, with Lightning's meanings.
PRECISIONS = {
    "32-true": Mode(),
    "16-mixed": Mode(autocast=torch.float16),
    "bf16-mixed": Mode(autocast=torch.bfloat16),
    "16-true": Mode(weights=torch.float16),
    "bf16-true": Mode(weights=torch.bfloat16),
    "64-true": Mode(weights=torch.float64),
    "32": Mode(),
    "64": Mode(weights=torch.float64),
}
