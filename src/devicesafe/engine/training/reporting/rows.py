"""Collects the values of one logged step. They are means over ranks, so every rank must call."""

from ..trainer.module import Experiment


def training_row(module: Experiment) -> dict[str, float]:
    """Returns the losses and learning rates, such as `train/loss` and `lr`.

    Those names are the last phase's. Another phase adds its own name: `train/critic/loss`.
    """
    losses: dict[str, float] = {}
    rates: dict[str, float] = {}
    for phase in reversed(module.phases):
        prefix = "" if phase is module.phases[-1] else f"/{phase.name}"
        terms = {"loss": 0.0} | module.step.losses[phase.name].compute(module.group)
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
