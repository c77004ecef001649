"""Tests that run before the first step, on copies of the objective.

cautions.py       warns of what would make the result depend on the devices or an interruption
metrics.py        tries the metrics on a validation batch
split_probe.py    runs the objective whole and in micro-batches, for both
"""

from .assembly import parts_for_evaluation, parts_for_training
from .cautions import Caution, preflight

__all__ = ["Caution", "parts_for_evaluation", "parts_for_training", "preflight"]
