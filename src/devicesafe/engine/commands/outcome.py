"""What a command returns."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Outcome:
    text: str | None = None  # None on every rank but rank 0
    status: int = 0


@dataclass(frozen=True)
class TrainOutcome(Outcome):
    summary: dict[str, Any] | None = None  # what summary.json holds, on rank 0 of a finished run
    run_dir: str | None = None  # on rank 0: where the run went, which may be a sibling folder
