"""The values in a row of the logs. Every rank must ask for them, as they are means over ranks."""

from ..module import Experiment


def training_row(module: Experiment) -> dict[str, float]:
    """`train/loss` and `lr` are the last phase's. The other phases' have their name added."""
    losses: dict[str, float] = {}
    rates: dict[str, float] = {}
    for phase in reversed(module.phases):
        prefix = "" if phase is module.phases[-1] else f"/{phase.name}"
        terms = {"loss": 0.0} | module.losses[phase.name].compute(module.group)
        losses |= {f"train{prefix}/{name}": mean for name, mean in terms.items()}
        groups = phase.optimizer.param_groups
        rates[f"lr{prefix}"] = float(groups[0]["lr"])
        for number, group in enumerate(groups):
            if "name" in group or number > 0:
                rates[f"lr{prefix}/{group.get('name', number)}"] = float(group["lr"])
    return losses | rates


def logged_by_callbacks(module: Experiment) -> dict[str, float]:
    """The latest value of each name that a callback has logged since the last call."""
    if not module.logged_names:
        return {}
    values = module.trainer.callback_metrics
    row = {name: float(values[name]) for name in module.logged_names if name in values}
    module.logged_names.clear()
    return {name: value for name, value in row.items() if name != "step"}
