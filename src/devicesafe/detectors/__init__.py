"""The detectors of `devicesafe run`. `watching/` explains their two parts, probes and judges.

`session.py` starts those listed here. They find `crashes.py`, `hangs/`, and faults in `devices/`,
`weights/`, `data/` and `files/`. `training.py` and `audit.py` add events for them to listen to.
`causes.py` explains an exception, and `assumptions.py` lists what --shapes-only has assumed.
"""

from ..watching.setup import Setup
from .assumptions import AssumptionJudge, AssumptionProbe
from .causes import CheckpointingProbe
from .crashes import CrashJudge, CrashProbe
from .data.augmentation import AugmentationJudge, AugmentationProbe
from .data.epochs import EpochProbe
from .data.noise import NoiseJudge, NoiseProbe
from .data.overlap import OverlapJudge
from .data.seeds import SeedProbe
from .devices.gpus import GpuJudge, GpuProbe
from .devices.growth import GrowthProbe
from .devices.strays import OriginProbe
from .devices.usage import PurposeProbe, TrafficJudge, TrafficProbe
from .files.accesses import FileProbe
from .files.nodes import NodeFileJudge
from .files.races import RaceJudge
from .files.signalling import SignallingProbe
from .hangs.deadlocks import DeadlockJudge
from .hangs.matching import MatchJudge
from .hangs.waits import CollectiveProbe
from .training import Training
from .weights.gradients import GradientProbe
from .weights.parameters import ParameterProbe
from .weights.replicas import ReplicaJudge
from .weights.scaling import ScalingProbe

JUDGES = (
    MatchJudge,
    DeadlockJudge,
    GpuJudge,
    ReplicaJudge,
    OverlapJudge,
    NoiseJudge,
    AugmentationJudge,
    RaceJudge,
    NodeFileJudge,
    TrafficJudge,
    AssumptionJudge,
    CrashJudge,  # last, since another finding may explain a crash
)


def make_probes(setup: Setup, *further: object) -> list[object]:
    training = Training()
    epochs, seeds = EpochProbe(training), SeedProbe()
    return [
        training,
        CollectiveProbe(),
        OriginProbe(),
        GpuProbe(),
        PurposeProbe(),
        TrafficProbe(),
        AssumptionProbe(),
        GrowthProbe(),
        ParameterProbe(training),
        epochs,
        AugmentationProbe(epochs),
        seeds,
        NoiseProbe(training, seeds, sees_batches=not setup.role),  # `compare` makes noise constant
        GradientProbe(training),
        ScalingProbe(),
        CheckpointingProbe(),
        FileProbe(),
        SignallingProbe(),
        *further,
        CrashProbe(),  # last, so that the others report before it announces the exit
    ]
