"""The LightningModule, through which the Trainer reaches the objective and the step."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor
from torch.optim import Optimizer

from ...config import Config
from ...config.saved import to_stored
from ..devices.group import Group
from ..lightning_module.objective import ModuleObjective
from ..lightning_module.overrides import give_added_keys
from ..loading.batches import Batch, Place
from ..randomness.generators import find_generators
from ..records.checkpoints import FORMAT_VERSION, explaining_a_misfit
from ..records.frozen_weights import FrozenWeights, complete_weights
from ..step.buffers import get_attributes, set_attributes
from ..step.calling import Output, weigh
from ..step.objective import Objective
from ..step.optimizers import Phase, build_phases
from ..step.whole_batch import WholeBatch
from ..strategies.choosing import parallelism_of
from ..strategies.runner import Runner
from .lightning_internals import CURRENT_HOOK, count_step, restart_loop_at, swap_with_average
from .optimizer_step import OptimizerStep

PER_STEP = {CURRENT_HOOK, "batch_rows", "batch_total", "place"}


class Experiment(LightningModule):
    """To Lightning, one batch is one optimizer step, and the whole run is one epoch."""

    objective: Objective

    def __init__(
        self, config: Config, objective: Objective, group: Group, monitor_mode: str = "min"
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.config, self.group, self.monitor_mode = config, group, monitor_mode
        self.phases: list[Phase] = []
        self.logged_names: dict[str, None] = {}  # what callbacks have logged since the last row
        self.batch_rows = self.batch_total = 1  # of this process, and of all
        self.shows_average = False
        self.place = Place()  # of the latest training batch
        self.frozen: FrozenWeights | None = None  # which checkpoints leave out
        self.runner: Runner
        self.step: OptimizerStep
        # Share the objective's submodules, so that keys are `model.*` and not `objective.model.*`.
        for registry in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            vars(self)[registry] = vars(objective)[registry]
        vars(self)["objective"] = objective

    def __setattr__(self, name: str, value: Any) -> None:
        if name in PER_STEP:  # nn.Module's checks on them would take a tenth of a fast step
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the run's state out of a copy, such as weight averaging makes."""
        return super().__getstate__() | dict.fromkeys(
            ["group", "runner", "step", "phases", "frozen"]
        )

    def on_train_start(self) -> None:
        self._make_runner()

    def on_validation_start(self) -> None:
        if self.trainer.state.fn == "validate":
            self._make_runner()

    def _make_runner(self) -> None:
        """Only now has the strategy wrapped or sharded the objective."""
        config, strategy = self.config, self.trainer.strategy
        parallelism = parallelism_of(strategy, self.objective, self.group, config)
        generators = [] if config.has_first_rules else find_generators(self.objective)
        self.runner = Runner(
            parallelism, strategy.precision_plugin, strategy.root_device, generators
        )
        self.step = OptimizerStep(self, self.runner, config.micro_batch_size is not None)

    def forward(self, run_objective: Callable[[], Any]) -> Any:
        """DDP wraps this module, so each forward pass goes through here."""
        return run_objective()

    def transfer_batch_to_device(
        self, batch: Batch, device: torch.device, dataloader_idx: int
    ) -> Batch:
        self.batch_rows = sum(micro_batch.rows for micro_batch in batch.micro_batches)
        self.batch_total = batch.total
        convert = self.trainer.precision_plugin.convert_input
        moved = batch.map(lambda value: move_data_to_device(convert(value), device))
        if self.config.trainer.precision == "bf16-true" and not self.training:
            for part, original in zip(moved.micro_batches, batch.micro_batches, strict=True):
                part.unrounded = move_data_to_device((original.input, original.target), device)
        return moved

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        self.place = batch.place
        try:
            self.step(batch, self.phases)
        except StopIteration as error:  # Lightning would take it for the end of the data
            raise RuntimeError("a callback or an optimizer raised StopIteration") from error
        count_step(self.trainer)
        return {"loss": self.step.losses[self.phases[-1].name].total("loss")}

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Clips the gradients' norm, which Lightning does not under manual optimization."""
        largest_norm = self.config.trainer.gradient_clip_val
        if not largest_norm:
            return
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        if scaler and getattr(optimizer, "_step_supports_amp_scaling", False):
            scaler.unscale_(optimizer)  # Lightning leaves that to a fused optimizer
        parameters = [weight for group in optimizer.param_groups for weight in group["params"]]
        torch.nn.utils.clip_grad_norm_(parameters, largest_norm)

    def on_validation_model_eval(self) -> None:
        self._show_average(True)
        self.modes = [module.training for module in self.objective.modules()]
        self.eval()

    def on_validation_model_train(self) -> None:
        """Restores each module's mode by calling its `train`. Lightning would only set flags."""
        self.training = True
        for module, training in zip(self.objective.modules(), self.modes, strict=False):
            if module.training != training:
                module.train(training)
        self._show_average(False)

    def _show_average(self, shown: bool) -> None:
        """Swaps averaged weights in or out here, so that every callback's hooks see them."""
        if shown != self.shows_average:
            for callback in self._averaging_callbacks():
                swap_with_average(callback, self)
            self.shows_average = shown

    def _averaging_callbacks(self) -> list[WeightAveraging]:
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        return [callback for callback in callbacks if isinstance(callback, WeightAveraging)]

    def validation_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        phase = list(self.objective.phases())[-1]
        if isinstance(self.objective, ModuleObjective):  # each rank has a whole batch of its own
            (part,) = batch.micro_batches
            part = replace(part, positions=range(size := len(part.positions)))
            return {"outputs": self.runner.evaluate([part], phase, WholeBatch(size, Group()))}
        count = weigh(self.objective, batch.micro_batches, batch.total, self.group)
        whole_batch = self.runner.gather_whole_batch(batch, phase)
        outputs: list[Output] = []
        for micro_batches in batch.passes:
            outputs += self.runner.evaluate(micro_batches, phase, whole_batch)
        return {"outputs": outputs, "count": count}

    def configure_optimizers(self) -> Any:
        self.phases[:] = build_phases(self.config, self.objective, self.monitor_mode)
        schedulers = [phase.scheduler for phase in self.phases if phase.scheduler]
        if isinstance(self.objective, ModuleObjective):
            schedulers += [entry.scheduler for entry in self.objective.view.lr_scheduler_configs]
        # The step runs the schedulers. Lightning saves them, and shows them to callbacks.
        entries = [{"scheduler": scheduler, "interval": "step"} for scheduler in schedulers]
        return [phase.optimizer for phase in self.phases], entries

    def log(self, name: str, value: Any, *args: Any, **options: Any) -> None:
        """Sends what a callback logs to the next row of metrics.csv, and so to every logger."""
        if options.pop("logger", None) is not False:
            self.logged_names[name] = None
        # Lightning divides by this weight, and a rank may have had no sample of the last batch.
        in_a_batch = "_batch_" in (getattr(self, CURRENT_HOOK) or "")
        options["batch_size"] = options.get("batch_size") or (self.batch_rows if in_a_batch else 1)
        super().log(name, value, *args, **options, logger=False)  # type: ignore[misc]

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self.objective.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.objective.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        with explaining_a_misfit(self.config.run_dir, "Add --fresh to start again."):
            return self.objective.load_state_dict(*args, **kwargs)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(format_version=FORMAT_VERSION, config=to_stored(self.config))
        if attributes := get_attributes(self.objective):
            checkpoint["attributes"] = move_data_to_device(attributes, "cpu")
        if self.shows_average and "current_model_state" in checkpoint:  # saved in a validation
            average, trained = checkpoint["current_model_state"], checkpoint["state_dict"]
            checkpoint.update(state_dict=average, current_model_state=trained)
        if self.frozen:
            self.frozen.leave_out_of(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        restart_loop_at(self.trainer, checkpoint)
        complete_weights(checkpoint, self.objective, self.config.run_dir)
        give_added_keys(self.objective.model, checkpoint)
        checkpoint["callbacks"].pop("SpikeDetection", None)  # it crashes on its own saved state
        device = self.trainer.strategy.root_device
        set_attributes(self.objective, checkpoint.get("attributes", {}), device)
        if "current_model_state" in checkpoint and not self._averaging_callbacks():
            # The run had weight averaging, so `state_dict` is the average and not what trained.
            checkpoint["state_dict"] = checkpoint["current_model_state"]
