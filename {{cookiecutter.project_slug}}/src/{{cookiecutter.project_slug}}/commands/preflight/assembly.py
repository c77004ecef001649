from ...config import Config
from ...training.devices.layout import Layout
from ...training.loading.samples import Samples
from ...training.parts import Parts
from ..parts import build_metrics, build_objective
from .cautions import preflight
from .metrics import try_metrics
from .split_probe import device_and_seconds


def parts_for_training(
    config: Config, layout: Layout, train: Samples, val: Samples
) -> tuple[Parts, list[str]]:
    cautions = []
    if layout.rank == 0:
        cautions = preflight(config, train, *device_and_seconds(config, layout))
    parts = Parts(build_objective(config), build_metrics(config), val)
    if layout.rank == 0:
        try_metrics(config, layout, parts)
    return parts, [f"{caution.message} {caution.fix}" for caution in cautions]


def parts_for_evaluation(config: Config, layout: Layout, samples: Samples) -> Parts:
    return Parts(build_objective(config), build_metrics(config), samples)
