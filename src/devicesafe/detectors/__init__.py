"""The detectors of `devicesafe run`. `watching/` explains their two parts, probes and judges.

`session.py` starts those listed here. They find `crashes.py`, `hangs/`, and faults in `devices/`,
`weights/`, `data/` and `files/`. `training.py` and `audit.py` add events for them to listen to.
"""

from .crashes import CrashJudge, CrashProbe
from .data.augmentation import AugmentationJudge, AugmentationProbe
from .data.epochs import EpochProbe
from .data.noise import NoiseJudge, NoiseProbe
from .data.overlap import OverlapJudge
from .devices.gpus import GpuJudge, GpuProbe
from .devices.growth import GrowthProbe
from .devices.strays import OriginProbe
from .files.accesses import FileProbe
from .files.races import RaceJudge
from .files.signalling import SignallingProbe
from .hangs.deadlocks import DeadlockJudge
from .hangs.matching import MatchJudge
from .hangs.waits import CollectiveProbe
from .training import Training
from .weights.gradients import GradientProbe
from .weights.parameters import ParameterProbe
from .weights.replicas import ReplicaJudge

JUDGES = (
    MatchJudge,
    DeadlockJudge,
    GpuJudge,
    ReplicaJudge,
    OverlapJudge,
    NoiseJudge,
    AugmentationJudge,
    RaceJudge,
    CrashJudge,  # last, since another finding may explain a crash
)


def make_probes() -> list[object]:
    training = Training()
    epochs = EpochProbe(training)
    return [
        training,
        CollectiveProbe(),
        OriginProbe(),
        GpuProbe(),
        GrowthProbe(),
        ParameterProbe(training),
        epochs,
        AugmentationProbe(epochs),
        NoiseProbe(training),
        GradientProbe(training),
        FileProbe(),
        SignallingProbe(),
        CrashProbe(),  # last, so that the others report before it announces the exit
    ]
