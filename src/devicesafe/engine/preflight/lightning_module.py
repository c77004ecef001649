"""Trial runs of a LightningModule: how to merge its micro-batches, and how to validate it."""

import contextlib
from typing import Any

from ...failures import InputError
from ..config import Config
from ..training.devices.group import Group
from ..training.lightning_module.effects import Effects, apply, declared_rule
from ..training.lightning_module.logbook import collecting_logs
from ..training.lightning_module.merging import Merger, Part, Rules, cannot_merge
from ..training.lightning_module.objective import ModuleObjective
from ..training.lightning_module.overrides import assigned_by, overrides
from ..training.loading.samples import Samples
from ..training.step.optimizers import build_phases
from .findings import Caution
from .probe import Probe, inconclusive_on_error

TRAINING_START = ("on_fit_start", "on_train_start", "on_train_epoch_start")
VALIDATION_START = ("on_validation_start", "on_validation_epoch_start")


def ready_for_trials(config: Config, objective: Any, with_validation: bool = False) -> None:
    """Gives a copy its optimizer, and the attributes that its hooks would have made by then."""
    view = objective.view
    view.optimizers[:] = [phase.optimizer for phase in build_phases(config, objective, "min")]
    _run_hooks_that_add_attributes(objective, TRAINING_START + VALIDATION_START * with_validation)


def _run_hooks_that_add_attributes(objective: ModuleObjective, hooks: tuple[str, ...]) -> None:
    """Only those that make an attribute which the module lacks, since hooks may write files."""
    model = objective.model
    objective.attach()
    for hook in hooks:
        if overrides(model, hook) and any(
            getattr(model, name, None) is None for name in assigned_by(model, hook)
        ):
            with collecting_logs(), contextlib.suppress(Exception):
                getattr(model, hook)()
    objective.find_layers()


def find_rules(probe: Probe) -> Rules | None:
    """None if the step cannot be tried. Parts of unequal size tell more rules apart."""
    size = len(probe.whole)
    rules = _fit_rules(probe, max(size // 3, 1))
    return _fit_rules(probe, size // 2) if rules is None else rules


@inconclusive_on_error
def _fit_rules(probe: Probe, cut: int) -> Rules:
    """Compares a batch with its two parts, after a first step has filled the counters."""
    model, parts = probe.objective.model, [probe.whole[:cut], probe.whole[cut:]]
    apply(model, _effects(probe, parts[:1])[0].value | {"metrics": {}})
    (whole,), of_parts = _effects(probe, [probe.whole]), _effects(probe, parts)
    rules: Rules = {}
    with contextlib.suppress(InputError):  # which has left None as the rule
        Merger(model, rules).effects(of_parts, whole.value)
    return rules


def merging_cautions(
    config: Config, objective: ModuleObjective, rules: Rules | None
) -> list[Caution]:
    if rules is None:
        message = "training_step fails in a trial run, so it is not known how to split its batch."
        fix = "Run it on one device, to see any bug. To take it for a mean: check.skip=[split]."
        return [Caution("split", "split", objective.model, message, fix)]
    unfit = [path for path, rule in rules.items() if rule is None]
    cautions = []
    if path := next((path for path in unfit if path[0] != "logs"), None):
        is_cut = (config.micro_batch_size or config.batch_size) < config.batch_size
        message, _, fix = cannot_merge(path).partition(". ")
        cautions.append(
            Caution("split", "all" if is_cut else "split", objective.model, f"{message}.", fix)
        )
    if names := ", ".join(dict.fromkeys(f"`{path[1]}`" for path in unfit if path[0] == "logs")):
        message = f"Where a batch is split, training_step's {names} is a mean over its parts."
        fix = "That changes no weight. For the whole batch's value, log a torchmetrics Metric."
        cautions.append(Caution("logged_mean", "none", objective.model, message, fix))
    return cautions


def examine_validation(probe: Probe, samples: Samples, stage: str) -> dict[str, Any]:
    """Returns the objective's `shares_validation`, and the `directions` of its logged metrics."""
    objective: Any = probe.objective.eval()
    objective.evaluation, prefix = stage, "on_test" if stage == "test" else "on_validation"
    _run_hooks_that_add_attributes(objective, (f"{prefix}_start", f"{prefix}_epoch_start"))
    if (effects := _validation_effects(probe, samples)) is None:
        return {}
    metrics = objective.metrics()
    rules = [declared_rule(metrics[n], s) for n in effects["metrics"] for s in metrics[n]._defaults]
    has_hooks = any(overrides(objective.model, f"{prefix}_batch_{at}") for at in ("start", "end"))
    return {
        "shares_validation": all(rules) and not effects["state"] and not has_hooks,
        "directions": {
            entry["name"]: metrics[entry["metric"]].higher_is_better
            for entry in effects["logs"]
            if entry["metric"]
        },
    }


@inconclusive_on_error
def _validation_effects(probe: Probe, samples: Samples) -> Effects:
    probe.samples = samples
    probe.use_samples(samples.examples(probe.size, 0))
    return _effects(probe, [probe.whole])[0].value


def _effects(probe: Probe, parts: list[range]) -> list[Part]:
    journal: Any = probe.objective.journal
    journal.open(takes_back=True)
    try:
        probe.run("main", parts)
    finally:
        found = journal.close(Group(), probe.device)
    return found
