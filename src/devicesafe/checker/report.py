"""What the checker finds, and how it is shown."""

import json
import textwrap
from dataclasses import asdict, dataclass, field
from typing import Literal

from ..places import Place

SETTINGS = {
    "gpu": "on one GPU",
    "data_parallel": "under DataParallel",
    "ddp": "under DDP",
    "dtype": "in another dtype",
}

# Users' scripts test for these words, so none may be renamed.
Kind = Literal[
    "attention",
    "autocast",
    "batch_size",
    "broadcast",
    "collective",
    "cpu_argument",
    "cpu_failure",
    "cpu_only",
    "crash",
    "deterministic",
    "device_mix",
    "diverged",
    "dtype_mix",
    "exception",
    "fft_size",
    "gather",
    "generator",
    "gradient",
    "gradient_twice",
    "hang",
    "kept_graph",
    "legacy_constructor",
    "lost_state",
    "no_kernel",
    "not_finite",
    "numpy",
    "other",
    "overflow",
    "replica",
    "rnn_layout",
    "rnn_mode",
    "scatter",
    "shared_state",
    "squeeze",
    "stale_cache",
    "unregistered",
    "unsynced_buffer",
    "untied",
    "unused_parameter",
]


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

    def as_finding(self, setting: str) -> "Finding":
        return Finding(self.severity, setting, *self.place, self.message, self.fix, self.kind)


@dataclass(frozen=True)
class Finding:
    severity: str
    setting: str
    file: str
    line: int
    message: str
    fix: str
    kind: str = "other"

    def __str__(self) -> str:
        place = Place(self.file, self.line)
        first, *listed = self.message.splitlines()
        message, fix = (
            textwrap.fill(text, 96, initial_indent="  ", subsequent_indent="  ", **_WHOLE_WORDS)
            for text in (first, f"Fix: {self.fix}")
        )
        label = self.kind if self.setting == "run" else self.setting  # a run has only one setting
        heading = f"{place}: {self.severity} [{label}]"
        listed = [f"    {line}" for line in listed]
        return "\n".join([heading, f"      {place.source}", message, *listed, fix])


@dataclass
class Report:
    findings: list[Finding]
    skipped: dict[str, str] = field(default_factory=dict)  # the reason, by setting

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def exit_status(self) -> int:
        return 1 if self.errors else 0

    def to_json(self) -> str:
        return json.dumps({"findings": [asdict(finding) for finding in self.findings]})

    def __str__(self) -> str:
        errors, warnings = len(self.errors), len(self.findings) - len(self.errors)
        checked = ", ".join(setting for setting in SETTINGS if setting not in self.skipped)
        summary = [
            f"{count(errors, 'error')}, {count(warnings, 'warning')}. Checked: {checked}.",
            *(f"Skipped {setting}: {reason}." for setting, reason in self.skipped.items()),
        ]
        return "\n\n".join([*map(str, self.findings), "\n".join(summary)])


_WHOLE_WORDS: dict = {"break_long_words": False, "break_on_hyphens": False}


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"
