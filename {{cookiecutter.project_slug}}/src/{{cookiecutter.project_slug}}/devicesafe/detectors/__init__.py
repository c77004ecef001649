"""The rules that a distributed script must keep, and the detectors that watch for each."""

from .augmentation import AugmentationJudge, AugmentationProbe
from .crashes import CrashJudge, CrashProbe
from .deadlocks import DeadlockJudge
from .epochs import EpochProbe
from .files import FileProbe
from .gpus import GpuJudge, GpuProbe
from .gradients import GradientProbe
from .growth import GrowthProbe
from .matching import MatchJudge
from .noise import NoiseJudge, NoiseProbe
from .overlap import OverlapJudge
from .parameters import ParameterProbe
from .races import RaceJudge
from .replicas import ReplicaJudge
from .signalling import SignallingProbe
from .strays import OriginProbe
from .training import Training
from .waits import CollectiveProbe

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
        CrashProbe(),  # last, so that the others have spoken when it says that the process ends
    ]
