"""Lists the lines that read a value which a run with --shapes-only does not have."""

from typing import NamedTuple

from ..places import Place, user_line
from ..simulator.events import ValueAssumed
from ..watching.link import link
from ..watching.run import Judge, Process


class Assumption(NamedTuple):
    place: Place
    what: str


class AssumptionProbe:
    def __init__(self) -> None:
        self.places: set[Place] = set()

    def on_assumption(self, event: ValueAssumed) -> None:
        if (place := user_line()) not in self.places:
            self.places.add(place)
            link.send(Assumption(place, event.what), wait=True)


class AssumptionJudge(Judge):
    def on_assumption(self, event: Assumption, sender: Process) -> None:
        self.run.report.assumed.setdefault(event.place, event.what)
