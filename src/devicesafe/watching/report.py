"""What the detectors found in a run, and how it is shown."""

import json
from dataclasses import dataclass, field
from typing import Literal, get_args

from ..findings import Finding, Findings, Kind
from ..places import Place
from ..sizes import format_size
from .usage import Usage, grouped

# Users' scripts test for these words, so none may be renamed. The checker's kinds occur too.
RunKind = Literal[
    "collective_mismatch",
    "clipped_scaled",
    "cut_gradient",
    "deadlock",
    "different_samples",
    "different_weights",
    "different_rate",
    "different_loss",
    "different_gradient",
    "different_update",
    "different_score",
    "diverged",
    "foreign_gpu",
    "forked_cuda",
    "memory_growth",
    "other_node",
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
NEED_VALUES = ["diverged", "outside_ddp", "unaveraged", "same_noise", "overlap"]
DETAILED_FROM = 2**26  # bytes on a GPU, below which the report gives only the peak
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
    usage: Usage = field(default_factory=Usage)
    shapes_only: bool = False
    assumed: dict[Place, str] = field(default_factory=dict)  # what stood in for a missing value
    compared: str | None = None  # what `compare` has held against each other

    def to_json(self) -> str:
        findings = [{name: getattr(found, name) for name in FIELDS} for found in self.findings]
        report = {"findings": findings, **self.usage.to_json()}
        if self.shapes_only:
            assumed = [place._asdict() | {"value": what} for place, what in self.assumed.items()]
            report |= {"assumed": assumed, "not_checked": NEED_VALUES}
        optional = {"not_simulated": self.not_simulated, "compared": self.compared}
        return json.dumps(report | {key: text for key, text in optional.items() if text}, indent=2)

    def __str__(self) -> str:
        used = {gpu: format_size(peak) for gpu, peak in sorted(self.memory.items()) if peak}
        pairs = grouped(used).items() if len(used) > 4 else ((used[gpu], gpu) for gpu in used)
        peaks = ", ".join(f"{size} on GPU {gpus}" for size, gpus in pairs)
        paragraphs = [*map(str, self.findings), self.compared]
        if self.answers_about_size and not self.compared:
            paragraphs += [str(self.usage), self._about_values()]
        last = self.summary + (f" Peak memory: {peaks}." if peaks else "")
        return "\n\n".join([*filter(None, paragraphs), last])

    @property
    def answers_about_size(self) -> bool:
        is_large = max(self.memory.values(), default=0) >= DETAILED_FROM
        return self.shapes_only or self.usage.limit is not None or is_large

    def _about_values(self) -> str:
        if not self.shapes_only:
            return ""
        lines = [f"Not checked where values are missing: {', '.join(NEED_VALUES)}."]
        if self.assumed:
            lines.append("A branch or a shape may depend on what was assumed for missing values:")
        lines += [f"  {place} got {what}: {place.source}" for place, what in self.assumed.items()]
        return "\n".join(lines)
