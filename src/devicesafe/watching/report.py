"""What the detectors found in a run, and how it is shown."""

import json
from dataclasses import dataclass, field
from typing import Literal, get_args

from ..findings import Finding, Findings, Kind
from ..places import Place
from ..sizes import format_size

# Users' scripts test for these words, so none may be renamed. The checker's kinds occur too.
RunKind = Literal[
    "collective_mismatch",
    "cut_gradient",
    "deadlock",
    "diverged",
    "foreign_gpu",
    "forked_cuda",
    "memory_growth",
    "out_of_memory",
    "outside_ddp",
    "overlap",
    "padding",
    "same_noise",
    "same_order",
    "shared_gpu",
    "skipped_data",
    "timeout",
    "two_writers",
    "unaveraged",
    "unordered_read",
]
KINDS = {*get_args(RunKind), *get_args(Kind)}
FIELDS = ("severity", "kind", "file", "line", "message", "fix")


def error(kind: RunKind | Kind, place: Place, message: str, fix: str) -> Finding:
    """A finding for code that is certainly wrong."""
    return Finding("error", "run", *place, message, fix, kind)


def warning(kind: RunKind, place: Place, message: str, fix: str) -> Finding:
    """A finding for code that is suspicious, but may be intended."""
    return Finding("warning", "run", *place, message, fix, kind)


@dataclass
class RunReport(Findings):
    findings: list[Finding] = field(default_factory=list)
    memory: dict[int, int] = field(default_factory=dict)  # each GPU's peak, in bytes
    not_simulated: str | None = None  # the reason, if the run could not be simulated

    def to_json(self) -> str:
        findings = [{name: getattr(found, name) for name in FIELDS} for found in self.findings]
        memory = [{"gpu": gpu, "peak_bytes": peak} for gpu, peak in sorted(self.memory.items())]
        refusal = {"not_simulated": self.not_simulated} if self.not_simulated else {}
        return json.dumps({"findings": findings, "memory": memory, **refusal}, indent=2)

    def __str__(self) -> str:
        used = sorted((gpu, peak) for gpu, peak in self.memory.items() if peak)
        peaks = ", ".join(f"{format_size(peak)} on GPU {gpu}" for gpu, peak in used)
        return super().__str__() + (f" Peak memory: {peaks}." if peaks else "")
