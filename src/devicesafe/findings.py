"""A finding of `check` or of `run`: its kinds, its standard fixes, and how it is shown."""

import textwrap
from dataclasses import dataclass
from typing import Literal

from .places import Place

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

# The fix for each of the simulator's rules, other than that against mixing devices.
RULE_FIXES: dict[Kind, str] = {
    "attention": "Permit SDPBackend.MATH too, or use a dtype, mask and size that fit the kernel.",
    "autocast": "Use binary_cross_entropy_with_logits.",
    "collective": (
        "Give NCCL dense, contiguous tensors on this rank's GPU, and use only calls that it "
        "supports."
    ),
    "cpu_argument": "Call .cpu() on it.",
    "cpu_only": "Use an op that has a CUDA kernel, or run this one on a .cpu() copy.",
    "deterministic": (
        "Use an op that is deterministic on CUDA, or run this one on a .cpu() copy. To accept it, "
        "let deterministic mode only warn."
    ),
    "dtype_mix": "Cast the operands to one dtype: unlike the CPU, CUDA does not mix these.",
    "fft_size": "Call .float() on the input of the FFT, or pad its size to a power of two.",
    "generator": "Draw the random numbers on the generator's device, then move the result.",
    "gradient": "Move the gradient to the device of the input that it belongs to.",
    "legacy_constructor": "Cast with .to(dtype), which keeps the device.",
    "no_kernel": "Cast the operands with .float(), and keep autocast off for this call.",
    "numpy": "Use torch's own function, or call .detach().cpu() first.",
    "rnn_layout": "Call .contiguous() on the hidden state.",
    "rnn_mode": (
        "Keep the RNN in training mode, with dropout=0 and requires_grad_(False) if it is frozen. "
        "Or call it under torch.backends.cudnn.flags(enabled=False)."
    ),
    "other": "Change this call: the CPU accepts it, but CUDA does not.",
}
REGISTER_A_BUFFER = "Register it as a buffer, so that it moves with the module."
_PARAGRAPH = textwrap.TextWrapper(96, "  ", "  ", break_long_words=False, break_on_hyphens=False)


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
        message, fix = _PARAGRAPH.fill(first), _PARAGRAPH.fill(f"Fix: {self.fix}")
        label = self.kind if self.setting == "run" else self.setting  # a run has only one setting
        heading = f"{place}: {self.severity} [{label}]"
        listed = [f"    {line}" for line in listed]
        return "\n".join([heading, f"      {place.source}", message, *listed, fix])


@dataclass
class Findings:
    """What the reports of `check` and of `run` have in common."""

    findings: list[Finding]

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def summary(self) -> str:
        counts = {"error": len(self.errors), "warning": len(self.findings) - len(self.errors)}
        return ", ".join(f"{n} {noun}{'' if n == 1 else 's'}" for noun, n in counts.items()) + "."

    def __str__(self) -> str:
        """The findings, and then their numbers. Each report continues that last line."""
        return "\n\n".join([*map(str, self.findings), self.summary])


def kind_of_rule(rule: str) -> Kind:
    return next((kind for kind in RULE_FIXES if kind == rule), "other")
