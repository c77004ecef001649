"""The faults that the checker's runs find, and the report that they end up in."""

import json
from dataclasses import asdict, dataclass, field

from ..findings import Finding, Findings, Kind
from ..places import Place

SETTINGS = {
    "gpu": "on one GPU",
    "data_parallel": "under DataParallel",
    "ddp": "under DDP",
    "dtype": "in another dtype",
}
WITHOUT_VALUES = (
    "The module is too large to compute, so it ran on shapes alone. Outputs, gradients and state "
    "were not compared by value: for that, check a smaller one."
)


@dataclass
class Fault:
    """A finding before duplicates are merged. `place` and `attribute` identify its cause."""

    kind: Kind
    place: Place
    message: str
    fix: str
    attribute: str | None = None
    severity: str = "error"
    exception: str | None = None  # set for an unexplained error, which the CPU may raise too

    def as_finding(self, setting: str) -> Finding:
        return Finding(self.severity, setting, *self.place, self.message, self.fix, self.kind)


@dataclass
class Report(Findings):
    skipped: dict[str, str] = field(default_factory=dict)  # the reason, by setting
    shapes_only: bool = False  # the module was too large to compute

    @property
    def exit_status(self) -> int:
        return 1 if self.errors else 0

    def to_json(self) -> str:
        how = {"shapes_only": True} if self.shapes_only else {}
        return json.dumps({"findings": [asdict(finding) for finding in self.findings], **how})

    def __str__(self) -> str:
        checked = ", ".join(setting for setting in SETTINGS if setting not in self.skipped)
        skipped = (f"Skipped {setting}: {reason}." for setting, reason in self.skipped.items())
        remarks = [*skipped, WITHOUT_VALUES] if self.shapes_only else skipped
        return "\n".join([f"{super().__str__()} Checked: {checked}.", *remarks])
