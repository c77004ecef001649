"""The objective that calls a LightningModule's own steps, and takes its optimizer."""

import contextlib
import inspect
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch.core import optimizer as lightnings
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only
from torchmetrics import Metric, MetricCollection

from ....failures import InputError
from ..devices.group import Group
from ..plain_data import NotPlain, decode, encode
from ..step.whole_batch import running_micro_batch
from .effects import Effects, detached, taking_back_metrics, taking_back_state
from .logbook import collecting_logs, log, name_metrics
from .merging import Part, Rules
from .overrides import TRANSFER_HOOKS, is_lightning_module, overrides, reads_argument
from .saved_state import restore_module
from .view import TrainerView

STEPS = {"train": "training_step", "val": "validation_step", "test": "test_step"}
RETURNED_LOSS = "the returned loss"  # logged under this name in a validation


class Journal:
    """Holds the effects of a batch's micro-batches. DataParallel's replicas share it."""

    def __init__(self) -> None:
        self.parts: dict[range, Part] | None = None  # by position, as a pass may run twice
        self.takes_back = True  # false where the batch is whole, and may change the module itself

    def open(self, takes_back: bool) -> None:
        self.parts, self.takes_back = {}, takes_back

    def close(self, group: Group, device: torch.device) -> list[Part]:
        """Returns the effects of all ranks, in their order."""
        own, self.parts, self.takes_back = list((self.parts or {}).values()), None, True
        return gather_parts(own, group, device)


def gather_parts(own: list[Part], group: Group, device: torch.device) -> list[Part]:
    if group.size == 1:
        return [
            part._replace(
                value=tree_map_only(Tensor, lambda t: t if t.is_cpu else t.to(device), part.value)
            )
            for part in own
        ]
    try:
        encoded = [(part.positions, part.weight, encode(part.value)) for part in own]
    except NotPlain:
        raise InputError(
            "a step or a hook of the module keeps something that ranks cannot exchange. Keep only "
            "tensors, arrays, numbers and text, in lists and dicts."
        ) from None
    ranks = group.all_gather(encoded)
    return [Part(p, weight, decode(value, device)) for rank in ranks for p, weight, value in rank]


class ModuleObjective(nn.Module):
    """Its `input` is the module's whole `batch`, and it has no target."""

    loss = None

    def __init__(self, model: Any, view: TrainerView) -> None:
        super().__init__()
        self.model, self.view, self.journal = model, view, Journal()
        self.evaluation = "val"  # the stage in eval mode. Trial runs set it to "train"
        self.rules: Rules = {}
        self.shares_validation = False  # whether the ranks can take turns with its batches
        self.directions: dict[str, bool | None] = {}  # whether higher is better, by logged name
        self.keeps_output = reads_argument(model, "on_train_batch_end", 0)
        self.takes_index = {step: _takes_index(getattr(model, step)) for step in STEPS.values()}
        self.find_layers()

    def find_layers(self) -> None:
        """Call it after any hook that may have added some."""
        layers = dict(self.model.named_modules())
        self.view.model = self.model
        self.metric_names = [name for name in layers if isinstance(layers[name], Metric)]
        self.module_names = [name for name in layers if is_lightning_module(type(layers[name]))]
        for layer in layers.values():
            if isinstance(layer, Metric):  # every rank has the state of all
                layer.distributed_available_fn = _never
            if isinstance(layer, MetricCollection):  # or its members would share their state
                layer._enable_compute_groups = layer._groups_checked = False
        self.attach()

    def attach(self, device: torch.device | None = None) -> None:
        """Sets what a Trainer sets. Copying the module, or moving the objective, loses that."""
        tensors = itertools.chain(self.model.parameters(), self.model.buffers())
        weight = next((each for each in tensors if each.is_floating_point()), None)
        known = {} if weight is None else {"_device": weight.device, "_dtype": weight.dtype}
        known |= {"_trainer": self.view, "log": log} | ({"_device": device} if device else {})
        for name in self.module_names:
            vars(self.model.get_submodule(name)).update(known)
        if self.view.datamodule is not None:
            self.view.datamodule.trainer = self.view

    def restore(self, checkpoint: dict[str, Any], device: torch.device) -> None:
        """For `evaluate`, after the weights have been loaded."""
        restore_module(self.model, checkpoint, device)
        self.view.current_epoch = checkpoint["lightning_module"]["place"][0]
        self.view.global_step = checkpoint["global_step"]

    def metrics(self) -> dict[str, Any]:
        return {name: self.model.get_submodule(name) for name in self.metric_names}

    def forward(self, input: Any, target: Any, phase: str = "main") -> tuple[Any, None]:
        stage = self.view.stage = "train" if self.training else self.evaluation
        tensors = (leaf for leaf in tree_leaves(input) if isinstance(leaf, Tensor))
        self.attach(next((tensor.device for tensor in tensors), None))
        step = STEPS[stage] if overrides(self.model, STEPS[stage]) else "training_step"
        stands_in = step != STEPS[stage]  # then only its loss counts
        batch = self.after_transfer(input)
        arguments = (batch, self.view.batch_idx) if self.takes_index[step] else (batch,)

        effects: Effects = {"state": {}, "metrics": {}, "output": None}
        metrics = self.metrics()
        with contextlib.ExitStack() as stack:
            if self.journal.takes_back or stands_in:
                stack.enter_context(taking_back_state(self.model, effects["state"]))
                device = self.model.device
                stack.enter_context(taking_back_metrics(metrics, effects["metrics"], device))
            effects["logs"] = logs = stack.enter_context(collecting_logs())
            output = getattr(self.model, step)(*arguments)
            loss = output.get("loss") if isinstance(output, Mapping) else output
            has_loss = isinstance(loss, Tensor) and loss.numel() == 1
            if stands_in:
                logs.clear()
            if has_loss and stage != "train":
                log(RETURNED_LOSS, loss)
            name_metrics(logs, metrics)
        if stage == "train" and not has_loss:
            raise InputError(
                f"{type(self.model).__name__}.training_step must return one number as its loss, "
                'alone or under "loss". It cannot skip a batch by returning None.'
            )
        if stands_in:
            effects.update(state={}, metrics={})
        elif stage != "train" or self.keeps_output:
            is_bare = stage == "train" and not isinstance(output, Mapping)
            effects["output"] = detached({"loss": output} if is_bare else output)
        part = running_micro_batch()
        if self.journal.parts is not None and part and not part.stand_in:
            self.journal.parts[part.positions] = Part(part.positions, part.weight, effects)
        return loss if has_loss else torch.zeros((), device=self.model.device), None

    def count(self, input: Any, target: Any) -> Any:
        """A module whose loss is a mean over tokens can say so, with a method `count(batch)`."""
        count = getattr(self.model, "count", None)
        return count(input) if inspect.ismethod(count) else None

    def phases(self) -> dict[str, list[nn.Module]]:
        return {"main": [self.model]}

    def own_optimizer(self) -> Optimizer:
        """Calls `configure_optimizers`. The schedulers go to the view, and the hooks step them."""
        name = f"{type(self.model).__name__}.configure_optimizers"
        self.attach()
        self.view.lengths_read.clear()
        try:
            configured = self.model.configure_optimizers() or []
            optimizers, schedulers, monitor = lightnings._configure_optimizers(configured)
            configs = lightnings._configure_schedulers_automatic_opt(schedulers, monitor)
        except MisconfigurationException as error:
            raise InputError(f"{name}: {' '.join(str(error).split())}") from None
        if len(optimizers) != 1:
            raise InputError(f"{name} must give one optimizer, not {len(optimizers)}.")
        self.view.optimizers[:], self.view.lr_scheduler_configs = optimizers, configs
        return optimizers[0]

    def after_transfer(self, batch: Any) -> Any:
        """Runs the transfer hooks, on a copy. The first two expect it on the CPU."""
        owners = [self.view.datamodule, self.model]  # as in Lightning, the data module's win
        before, transfer, after = (
            next((getattr(owner, hook) for owner in owners if overrides(owner, hook)), None)
            for hook in TRANSFER_HOOKS
        )
        if not (before or transfer or after):
            return batch
        device, batch = self.model.device, tree_map_only(Tensor, torch.clone, batch)
        with torch.autocast(device.type, enabled=False):
            if before or transfer:
                batch = move_data_to_device(batch, "cpu")
                batch = before(batch, 0) if before else batch
                batch = (
                    transfer(batch, device, 0) if transfer else move_data_to_device(batch, device)
                )
            return after(batch, 0) if after else batch


def _takes_index(step: Any) -> bool:
    kinds = [parameter.kind.name for parameter in inspect.signature(step).parameters.values()]
    return "VAR_POSITIONAL" in kinds or sum("POSITIONAL" in kind for kind in kinds) > 1


def _never() -> bool:
    return False
