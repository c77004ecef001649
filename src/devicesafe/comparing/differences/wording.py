"""How a difference is put into words."""

import math
from dataclasses import dataclass
from typing import Any

from ...findings import Finding
from ...places import Place


class NotComparable(Exception):
    """The two runs cannot be given the same task, so neither agreement nor a fault can be shown."""


@dataclass
class Runs:
    resumes: bool
    gpus: int = 1
    step: int = 0
    # The one GPU got a larger batch than its script has set, and so derives other numbers from it.
    is_enlarged: bool = False

    def both(self, first: Any, second: Any, with_pattern: bool = True) -> str:
        """The reference's value and the follower's."""
        shown = [f"{v:.6g}" if isinstance(v, float) else str(v) for v in (first, second)]
        if self.resumes:
            return f"{shown[0]} without the kill, and {shown[1]} after it"
        is_ratio = with_pattern and isinstance(first, float) and second
        pattern = self.pattern(first / second) if is_ratio else None
        return f"{shown[0]} on {self.gpus} GPUs, and {shown[1]} on one" + (
            f": {pattern}" if pattern else ""
        )

    def pattern(self, ratio: float, tolerance: float = 1e-4) -> str | None:
        n = self.gpus
        known = {n: f"{n} times", n * n: f"{n * n} times", math.sqrt(n): f"√{n} times"}
        for factor, words in known.items() if n > 1 else ():
            if math.isclose(ratio, factor, rel_tol=tolerance):
                return f"exactly {words} as much"
            if math.isclose(ratio, 1 / factor, rel_tol=tolerance):
                return f"exactly 1/{words.removesuffix(' times')} as much"
        return None

    def finding(self, is_error: bool, what: str, place: Place, message: str, fix: str) -> Finding:
        severity = "error" if is_error else "warning"
        return Finding(severity, "run", *place, message, fix, f"different_{what}")


def differ(one: float, other: float, relative: float, absolute: float = 0.0) -> bool:
    if math.isnan(one) or math.isnan(other):
        return math.isnan(one) != math.isnan(other)
    return not math.isclose(one, other, rel_tol=relative, abs_tol=absolute)
