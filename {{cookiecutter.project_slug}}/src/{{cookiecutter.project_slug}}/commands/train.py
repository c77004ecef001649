from ..config import Config
from ..training.launch import launch
from ..training.layout import Layout, check_batch_size, plan
from . import Outcome
from .parts import build_dataset, build_metrics, build_objective
from .rehearsal import rehearse


def train(config: Config, virtual_gpus: int | None = None) -> Outcome:
    with rehearse(virtual_gpus, config):
        layout = plan(config.trainer)
    check_batch_size(config, layout)
    return Outcome(launch(_train_rank, layout, config, virtual_gpus))


def _train_rank(layout: Layout, config: Config, virtual_gpus: int | None) -> str:
    from ..training.engine import fit  # a process that only starts others needs no Lightning

    with rehearse(virtual_gpus, config):
        train_set, val_set = build_dataset(config, "train"), build_dataset(config, "val")
        objective, metrics = build_objective(config), build_metrics(config)
        return fit(config, layout, objective, metrics, train_set, val_set)
