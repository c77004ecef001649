"""Validates a LightningModule on one set. Its scores are what it logs."""

from typing import Any

from lightning.pytorch import Trainer

from ..devices.group import Group
from ..loading.batches import Batch
from .effects import apply
from .hooks import HookCaller
from .logbook import Logbook
from .objective import RETURNED_LOSS, STEPS, ModuleObjective
from .overrides import overrides

LOSS_NAMES = ("{}/loss", "{}_loss", "{}/loss_epoch", "{}_loss_epoch", "valid_loss", "loss")


class ModuleScores:
    """Batches stay whole. The ranks take turns with them if they only add to logs and metrics."""

    def __init__(
        self, objective: ModuleObjective, group: Group, trainer: Trainer, name: str
    ) -> None:
        self.objective, self.model, self.stage = objective, objective.model, objective.evaluation
        self.group = group if objective.shares_validation else Group()
        self.call, self.logbook = HookCaller(objective), Logbook(is_training=False)
        self.call.connect(trainer)
        self.device, self.samples = trainer.strategy.root_device, 0
        self.prefix = "on_test" if self.stage == "test" else "on_validation"
        self.is_main = name == "val"  # or its values would replace those that are monitored
        self.own_names: set[str] = set()  # which are logged without val/ in front
        self.baseline: dict[str, float] = {}
        self.preview: list[Any] = []
        objective.view.stage, objective.view.sanity_checking = self.stage, trainer.sanity_checking
        self._hook("start")
        self._hook("epoch_start")

    def begin(self, batch: Batch) -> None:
        self.objective.view.batch_idx = batch.place.number
        hooks = (f"{self.prefix}_batch_{at}" for at in ("start", "end"))
        has_hook = any(overrides(self.model, hook) for hook in hooks)
        self.batch = self.call.as_transferred(
            batch.micro_batches[0].input if has_hook else None, batch
        )
        self._hook("batch_start", self.batch, batch.place.number, rows=batch.total)
        self.objective.journal.open(takes_back=self.group.size > 1)

    def add(self, batch: Batch, outputs: Any) -> None:
        if self.group.size > 1:  # no hook reads them, and they may be large
            for part in (self.objective.journal.parts or {}).values():
                part.value["output"] = None
        for part in self.objective.journal.close(self.group, self.device):
            rows = len(part.positions)
            self.logbook.add(apply(self.model, part.value), rows)
            self.samples += rows
        arguments = part.value["output"], self.batch, batch.place.number
        self._hook("batch_end", *arguments, rows=batch.total)

    def finish(self) -> dict[str, float]:
        values = self.logbook.values(self.model)  # before the hook, which may reset a metric
        self._publish(values)
        self._hook("epoch_end")
        self._publish(values := values | self.logbook.values(self.model))
        self._hook("end")
        self.logbook.reset_metrics(self.model)
        names = [*(name.format(self.stage) for name in LOSS_NAMES), RETURNED_LOSS]
        loss = next(({"loss": values[name]} for name in names if name in values), {})
        values.pop(RETURNED_LOSS, None)
        self.own_names = values.keys() - {"loss", "samples"}
        logged = {name.removeprefix(f"{self.stage}/"): value for name, value in values.items()}
        return {"samples": self.samples} | loss | logged | {"samples": self.samples}

    def _publish(self, values: dict[str, float]) -> None:
        if self.is_main:
            self.call.publish({name: values[name] for name in values if name != RETURNED_LOSS})

    def _hook(self, moment: str, *arguments: Any, rows: int | None = None) -> None:
        if overrides(self.model, STEPS[self.stage]):
            self.logbook.add(self.call(f"{self.prefix}_{moment}", *arguments), rows)
