"""What the trial runs find."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..training.parts import Adaptations

# Users' scripts test for these words in the output of `check --json`, so none may be renamed.
Kind = Literal[
    "changed_parameter",
    "logged_mean",
    "loss_mean",
    "memory",
    "metric_mean",
    "own_generator",
    "split",
    "unsaved_state",
    "untrained",
    "whole_batch",
]
# The runs that a finding would make wrong: all, those with several micro-batches in a step, those
# on several devices, or none.
Refused = Literal["all", "split", "devices", "none"]


class Caution(NamedTuple):
    """A finding, with the object to blame and the remedy."""

    kind: Kind
    refused: Refused
    culprit: object
    message: str
    fix: str


@dataclass
class Findings:
    adaptations: Adaptations = field(default_factory=Adaptations)
    cautions: list[Caution] = field(default_factory=list)
    has_noise: bool = False  # such as dropout, which another split draws differently
    needs_two_samples: bool = False  # in a training pass, as BatchNorm on plain vectors does
