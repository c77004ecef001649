"""Calls a LightningModule's hooks and schedulers where Lightning's Trainer would.

Each runs once in a step, on every rank, and sees the state of the whole batch.
"""

import copy
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from ....failures import InputError, suggest
from ..devices.group import Group
from ..loading.batches import Batch
from ..plain_data import decode, encode
from ..randomness.seeding import seed_all
from ..strategies.data_parallel import DataParallelStrategy
from ..strategies.sharded import with_whole_weights
from .effects import apply
from .logbook import Entry, Logbook, collecting_logs, name_metrics, with_plain_names
from .merging import Merger, Part
from .objective import ModuleObjective, gather_parts
from .overrides import overrides, reads_argument
from .saved_state import SavedState

GRADIENT_HOOKS = ("on_after_backward", "on_before_optimizer_step")  # which need the shards


class HookCaller:
    """Calls one hook: seeded, with the whole weights, and with its logs collected."""

    def __init__(self, objective: ModuleObjective) -> None:
        self.objective, self.model, self.view = objective, objective.model, objective.view
        self.trainer: Trainer

    def connect(self, trainer: Trainer) -> None:
        self.trainer, view = trainer, self.view
        view.global_rank, view.local_rank = trainer.global_rank, trainer.local_rank
        view.node_rank, view.global_step = (
            trainer.node_rank,
            trainer.global_step or view.global_step,
        )
        view.loggers = (trainer.is_global_zero and trainer.loggers) or view.loggers

    def __call__(self, hook: str, *arguments: Any) -> list[Entry]:
        if not overrides(self.model, hook):
            return []
        self.objective.attach()
        view, strategy = self.view, self.trainer.strategy
        key = (view.config.seed, hook, view.global_step, view.batch_idx if "batch" in hook else 0)
        seed_all(*key, cuda=strategy.root_device.type == "cuda")
        call = partial(getattr(self.model, hook), *arguments)
        with collecting_logs() as logs:
            result = call() if hook in GRADIENT_HOOKS else with_whole_weights(strategy, call)
        if hook == "on_train_batch_start" and result == -1:
            raise InputError(f"{hook} returned -1, but the engine cannot cut an epoch short.")
        if hook.endswith("_start") and "batch" not in hook:
            self.objective.find_layers()
        name_metrics(logs, self.objective.metrics())
        self.trainer.should_stop |= view.should_stop
        return logs

    def as_transferred(self, input: Any, batch: Batch) -> Any:
        """What a batch hook gets: the batch as the transfer hooks leave it."""
        if input is None:
            return None
        self.objective.attach()
        seed_all(*batch.seed, self.view.batch_idx, cuda=self.model.device.type == "cuda")
        return self.objective.after_transfer(input)

    def publish(self, values: dict[str, Any]) -> None:
        """Makes values available to the module, its schedulers and callbacks."""
        tensors = {name: torch.as_tensor(v) for name, v in with_plain_names(values).items()}
        self.view.callback_metrics.update(tensors)
        self.trainer.callback_metrics.update(tensors)


class ModuleHooks(Callback):
    """The training hooks. The supervisor calls `end_step`, which must follow the validation."""

    def __init__(self, objective: ModuleObjective, group: Group) -> None:
        self.objective, self.model, self.view = objective, objective.model, objective.view
        self.call, self.group = HookCaller(objective), group
        self.saved_state, self.logbook = SavedState(self.model), Logbook(is_training=True)
        self.of_step: dict[str, Any] = {}
        self.number = 0  # of the latest batch, in its epoch
        self.loaded: dict[str, Any] | None = None
        self.before_validation: dict[str, Any] | None = None
        self.reads_batch = reads_argument(self.model, "on_train_batch_start", 0)
        self.reads_batch |= reads_argument(self.model, "on_train_batch_end", 1)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.call.connect(trainer)
        self.view.optimizers[:], self.device = trainer.optimizers, trainer.strategy.root_device
        self.lengths = dict(self.view.lengths_read)
        if self.loaded is None:
            self._start()
            return
        saved = self.loaded
        if changed := [n for n, value in self.lengths.items() if saved["lengths"].get(n) != value]:
            raise InputError(
                f"configure_optimizers reads self.trainer.{changed[0]}, so a run of another "
                "length has another schedule. Add --fresh, or set a new run_dir."
            )
        self.view.current_epoch, self.number, self.view.is_last_batch = saved["place"]
        self._start_again(trainer.optimizers[0])
        self.saved_state.set(saved, self.device)
        vars(self.logbook).update(decode(saved["logbook"], self.device))
        self.call.publish(saved["callback_metrics"])
        self.of_step = saved["of_step"]  # for its row, if its validation is still to come

    def _start(self) -> None:
        self.logbook.add(self.call("on_fit_start") + self.call("on_train_start"), None)

    def _start_again(self, optimizer: Optimizer) -> None:
        """These hooks may open files and so must run, but may not set the weights again."""
        if overrides(self.model, "on_fit_start") or overrides(self.model, "on_train_start"):
            weights = {
                name: w.detach().to("cpu", copy=True) for name, w in self.model.state_dict().items()
            }
            groups = [copy.copy(group) for group in optimizer.param_groups]
            self._start()
            self.model.load_state_dict(weights, strict=False)
            optimizer.param_groups[:] = groups

    def on_train_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: Batch, *_: Any
    ) -> None:
        view, self.of_step = self.view, {}
        view.stage, view.global_step = "train", trainer.global_step
        view.current_epoch, view.batch_idx, view.is_last_batch, _name = batch.place
        self.number = batch.place.number
        if self.number == 0:
            self.logbook.add(self.call("on_train_epoch_start"), None)
        self.is_split = self.group.size > 1 or len(batch.micro_batches) > 1
        whole = self._whole(batch) if self.reads_batch else None
        self.batch_size, self.batch = batch.total, self.call.as_transferred(whole, batch)
        versions = _versions(self.batch)
        self._log(self.call("on_train_batch_start", self.batch, view.batch_idx))
        if (self.is_split or self.batch is not whole) and versions != _versions(self.batch):
            raise InputError("on_train_batch_start changes the batch: use on_after_batch_transfer.")
        self.objective.journal.open(takes_back=self.is_split)

    def on_before_optimizer_step(
        self, trainer: Trainer, module: LightningModule, optimizer: Optimizer
    ) -> None:
        self._log(self.call("on_after_backward") + self.call("on_before_optimizer_step", optimizer))

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        parts = self.objective.journal.close(self.group, self.device)
        effects = parts[0].value
        if self.is_split:
            if effects["state"] and isinstance(trainer.strategy, DataParallelStrategy):
                name = next(iter(effects["state"]))[0]
                raise InputError(f"training_step changes self.{name}, which dp's threads share.")
            effects = Merger(self.model, self.objective.rules).effects(parts)
        self._log(apply(self.model, effects))
        self.view.global_step = trainer.global_step
        self._step_schedulers(on_plateau=False)
        self._log(
            self.call("on_train_batch_end", effects["output"], self.batch, self.view.batch_idx)
        )
        if self.view.is_last_batch:
            self.call.publish(self.logbook.values(self.model))

    def end_step(self, engines: dict[str, float]) -> dict[str, float]:
        """Ends the epoch if its last batch is done. Adds the module's values to the engine's row.

        Where both use a name, such as train/loss, the column is the module's.
        """
        self.view.stage, self.view.batch_idx, self.before_validation = "train", self.number, None
        row = {name: float(value) for name, value in self.of_step.items()} if engines else {}
        taken = self.logbook.totals.keys() | self.logbook.metrics.keys()
        hidden = self.logbook.hidden
        if self.view.is_last_batch:
            values = self.logbook.values(self.model)  # before the hook, which may reset a metric
            self.logbook.add(self.call("on_train_epoch_end"), None)
            self.call.publish(values := values | self.logbook.values(self.model))
            self.logbook.reset_metrics(self.model)
            row, self.logbook = row | values, Logbook(is_training=True)
        self._step_schedulers(on_plateau=True)
        row = {name: value for name, value in row.items() if name not in {*hidden, "step"}}
        self.view.is_last_batch = False
        return {name: value for name, value in engines.items() if name not in taken} | row

    def remember_state(self) -> None:
        """Call it before a validation, since a checkpoint must not hold half of one."""
        self.before_validation = self.saved_state.get()

    def forget_validation(self) -> None:
        """Undoes one that the uninterrupted run did not have."""
        assert self.before_validation and self.loaded
        self.saved_state.set(self.before_validation, self.device)
        self.call.publish(self.loaded["callback_metrics"])
        self.before_validation = None

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        for hook in ("on_train_end", "on_fit_end"):
            self.call(hook)
        self.call("teardown", "fit")
        if self.view.datamodule is not None:
            self.view.datamodule.teardown("fit")

    def on_exception(self, trainer: Trainer, module: LightningModule, error: BaseException) -> None:
        if hasattr(self.view.datamodule, "on_exception"):
            self.view.datamodule.on_exception(error)

    def on_save_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        view = self.view
        weights = {k.removeprefix("model."): v for k, v in checkpoint["state_dict"].items()}
        lightnings = {"epoch": view.current_epoch, "global_step": trainer.global_step}
        self.model.on_save_checkpoint(given := lightnings | {"state_dict": weights})
        checkpoint["lightning_module"] = (self.before_validation or self.saved_state.get()) | {
            "added": {name: value for name, value in given.items() if name != "state_dict"},
            "datamodule": {} if view.datamodule is None else view.datamodule.state_dict(),
            "place": (view.current_epoch, self.number, view.is_last_batch),
            "lengths": self.lengths,
            "logbook": encode(vars(self.logbook)),
            "of_step": {name: float(value) for name, value in self.of_step.items()},
            "callback_metrics": {name: float(v) for name, v in view.callback_metrics.items()},
        }

    def on_load_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self.loaded = checkpoint["lightning_module"]
        if state := checkpoint["lightning_module"]["datamodule"]:
            self.view.datamodule.load_state_dict(state)

    def _log(self, entries: list[Entry]) -> None:
        self.of_step |= (values := self.logbook.add(entries, self.batch_size))
        self.call.publish(values)

    def _whole(self, batch: Batch) -> Any:
        own = [Part(part.positions, 0, part.input) for part in batch.micro_batches if part.rows]
        if not self.is_split:
            return own[0].value
        merger = Merger(self.model, {})
        return merger.value(("batch",), gather_parts(own, self.group, self.device))

    def _step_schedulers(self, on_plateau: bool) -> None:
        view = self.view
        counts = {
            "step": view.batch_idx + 1,
            "epoch": view.is_last_batch and view.current_epoch + 1,
        }
        for entry in view.lr_scheduler_configs:
            count = counts[entry.interval]
            if entry.reduce_on_plateau != on_plateau or not count or count % entry.frequency:
                continue
            score = None
            if on_plateau:
                known = view.callback_metrics
                score = self.group.broadcast(
                    float(known[entry.monitor]) if entry.monitor in known else None
                )
                if score is None and entry.strict:
                    hint = suggest(entry.monitor, known)
                    raise InputError(
                        f"a scheduler monitors {entry.monitor}, which nothing has logged. {hint}"
                    )
            if score is not None or not on_plateau:
                self.model.lr_scheduler_step(entry.scheduler, score)


def _versions(batch: Any) -> list[int]:
    return [leaf._version for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor)]
