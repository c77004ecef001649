"""The probes that the processes of each run of a comparison get."""

from ..simulator.simulation import simulations
from ..watching.setup import Setup
from .follower import Follower
from .launchers import OneProcess, OwnRendezvous
from .loaders import Loaders
from .neutral import Noise, PerSampleNorm
from .numbers import Numbers
from .recorder import Recorder
from .reference import Checkpoints, Reference
from .serving import Serving


def make_probes(setup: Setup) -> list[object]:
    simulations[-1].autocasts = False  # 16-bit rounding would hide a gap of one in a thousand
    recorder, noise = Recorder(), Noise()
    probes: list[object] = [recorder, noise, Numbers(recorder), PerSampleNorm()]
    if setup.role == "reference":
        recorder.partner = reference = Reference(setup, recorder)
        return [
            *probes,
            Loaders(setup, recorder, noise),
            Checkpoints(recorder, reference.note_save),
        ]
    recorder.partner = follower = Follower(setup, recorder)
    probes += [follower, OwnRendezvous(setup), Checkpoints(recorder)]
    if setup.resumes:
        return [*probes, Loaders(setup, recorder, noise)]
    return [*probes, Serving(setup, recorder, noise, follower), OneProcess()]
