"""A whole run, to fit or to validate: it picks the folder, and starts the Trainer."""

import contextlib
import itertools
import math
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ...failures import InputError
from ..config import Config
from ..config.loading import in_folder
from ..system.atomic import reporting_a_full_disk
from ..system.signals import handling_stop_signals
from .devices.group import Group, process_group
from .devices.layout import Layout
from .lightning_module.hooks import ModuleHooks
from .lightning_module.objective import ModuleObjective
from .loading.batches import TrainingPlans
from .loading.loader import Chain
from .loading.samples import Samples
from .loading.schedule import Schedule
from .loading.stream_loader import StreamLoader, make_loader
from .loading.stream_position import Bookmark
from .parts import Parts
from .randomness.global_state import restoring_global_state
from .records.checkpoints import load_fitting_weights, load_weights, read_checkpoint
from .records.frozen_weights import FrozenWeights
from .records.identity import Identity
from .records.lock import FolderTaken
from .records.provenance import is_restart
from .records.run_folder import RunFolder
from .records.siblings import choose_folder
from .records.stored import read_state
from .reporting.report import Report, Result, tensorboard_logger
from .scoring.validation import Validation
from .step.objective import Objective
from .strategies.choosing import timeout_and_backend
from .supervision.stopping import Reason, StopRequests, TimeIsUp
from .supervision.supervisor import Supervisor
from .trainer.assembly import build_trainer, quiet_lightning
from .trainer.callbacks import build_callbacks, build_loggers, monitors, take_time_limit
from .trainer.lightning_internals import after_each_step, skip_unused_hooks
from .trainer.module import Experiment
from .trainer.monitoring import check_monitors, monitor_mode
from .trainer.profiling import Profile


def fit(
    config: Config,
    layout: Layout,
    parts: Parts,
    train: Samples,
    warning_texts: Sequence[str] = (),
    fresh: bool = False,
) -> Result | None:
    """Trains, resuming from the run folder's checkpoint if it has one. Only rank 0 gets a result.

    `warning_texts` are printed once the run is sure to start. `fresh` moves an earlier run aside.
    """
    if config.drop_last and len(train) < config.batch_size:
        raise InputError(f"drop_last leaves no batch: data.train has only {len(train)} samples.")
    seconds, backend = timeout_and_backend(config.trainer, layout)

    with quiet_lightning(), process_group(layout, seconds, backend) as group:
        parts.prepare(group)
        mode = monitor_mode(config, parts.metrics, parts.objective)
        identity, taken = Identity(config, train, parts.val), list[Path]()
        while True:
            # Rank 0 alone looks at the disk, so that the ranks cannot disagree.
            choose = partial(_choose, identity, taken, fresh, mode)
            folder = _on_rank_0(choose, layout, group)
            try:
                return _fit_in(folder, identity, layout, group, parts, train, warning_texts)
            except FolderTaken:  # by a process that has chosen it at the same time
                if folder.path in taken or not folder.config.has_default_run_dir:
                    raise
                taken.append(folder.path)


def _choose(identity: Identity, taken: list[Path], fresh: bool, mode: str) -> RunFolder:
    """Hashes the code and the data, and picks the run's folder."""
    stored, path = identity.stored, Path(identity.config.run_dir).expanduser()
    default = path
    if identity.config.has_default_run_dir:
        path = choose_folder(default, identity, taken)
    state = None if fresh and not is_restart(path) else read_state(path)
    schedule = identity.schedule(state or {})
    if path != default:
        schedule = Schedule(in_folder(schedule.config, str(path)), schedule.samples)
    return RunFolder(schedule, stored, fresh, mode)


def _on_rank_0(function: Callable[[], Any], layout: Layout, group: Group) -> Any:
    """Gives every rank rank 0's result or InputError. Its signs of life prevent a timeout."""
    answer, done = None, threading.Event()

    def keep_in_touch() -> None:
        while not group.any([layout.rank == 0 and done.wait(0.25)])[0]:
            pass

    if layout.rank > 0:
        keep_in_touch()
    else:
        (thread := threading.Thread(target=keep_in_touch, daemon=True)).start()
        try:
            answer = function()
        except InputError as refusal:
            answer = refusal
        finally:
            done.set()
            thread.join()
    return group.broadcast_or_raise(answer)


def _fit_in(
    folder: RunFolder,
    identity: Identity,
    layout: Layout,
    group: Group,
    parts: Parts,
    train: Samples,
    warning_texts: Sequence[str],
) -> Result | None:
    """Builds the Trainer, claims the folder, and trains from the step that it has reached."""
    config, last_step, stops = folder.config, folder.schedule.last_step, StopRequests()
    with contextlib.ExitStack() as stack:
        # Bad settings must fail here, before the run folder is made.
        objective: Any = parts.objective
        callbacks, loggers = build_callbacks(config, layout, objective), build_loggers(config)
        time_limit, hooks = take_time_limit(callbacks), None
        if isinstance(objective, ModuleObjective):
            objective.view.config, objective.view.schedule = config, folder.schedule
            hooks = ModuleHooks(objective, group)
        else:
            check_monitors(config, parts.metrics, callbacks)
        if config.trainer.profile_steps:
            callbacks.append(Profile(config.trainer.profile_steps, last_step, folder.path))
        module = Experiment(config, parts.objective, group, folder.monitor_mode)
        module.configure_optimizers()
        validation = Validation(parts.val, parts.metrics, group, monitors(callbacks))
        supervisor = Supervisor(module, validation, folder, stops, time_limit, hooks)
        trainer = build_trainer(
            module,
            layout,
            [*filter(None, [hooks]), validation, *callbacks, supervisor],
            default_root_dir=folder.path,
            max_steps=last_step,
            max_epochs=1,
            val_check_interval=1,  # the supervisor decides
            check_val_every_n_epoch=None,
            log_every_n_steps=config.trainer.log_every_n_steps,
            num_sanity_val_steps=0,
        )
        skip_unused_hooks(validation)
        skip_unused_hooks(supervisor)
        after_each_step(trainer, supervisor.after_step)
        if not config.checkpoint.frozen_weights and layout.rank == 0:
            module.frozen = FrozenWeights(objective, [each.optimizer for each in module.phases])
        if config.init_from and (folder.fresh or not folder.last.exists()):
            warning_texts = [*warning_texts, *_load_initial_weights(config, parts.objective)]

        stack.enter_context(reporting_a_full_disk(folder.path))
        group.barrier()  # --fresh may move the file that another rank is reading as init_from
        position = _on_rank_0(lambda: stack.enter_context(folder.claim(identity)), layout, group)
        if position.finished:
            return Result.of_finished_run(folder, position) if layout.rank == 0 else None
        if position.step == 0:
            _load_validation_sets(config, layout, group, parts)
        stack.enter_context(handling_stop_signals(stops.on_signal))
        trainer.loggers = [tensorboard_logger(folder, position.step), *loggers]
        report = None
        if layout.rank == 0:
            report = Report(folder, layout, validation, trainer.loggers, position.step)
            show_bar = trainer.progress_bar_callback is None
            stack.enter_context(report.opened(warning_texts, show_bar))

        if position.step >= last_step:  # only a validation is left, which Lightning would skip
            last_step = trainer.fit_loop.epoch_loop.max_steps = position.step + 1
        steps = range(position.step, last_step)
        plans = TrainingPlans(config, layout, len(train), steps, train.order)
        on_errors = partial(stops.request, Reason.WORKER_DIED), group, supervisor.save_after_failure
        train_loader = make_loader(train, plans, config, layout, *on_errors)
        if isinstance(train_loader, StreamLoader) and position.stream:
            train_loader.continue_after(Bookmark.from_checkpoint(position.stream))
        val_loader = _validation_loader(config, layout, parts, *on_errors)
        supervisor.start_at(position, report, train_loader)
        stack.callback(train_loader.close)
        stack.callback(val_loader.close)
        try:
            checkpoint = folder.last if position.step else None
            loaders = train_loader, val_loader or None
            trainer.fit(module, *loaders, ckpt_path=checkpoint, weights_only=True)
        except TimeIsUp as stop:
            return Result(str(stop), None, config.run_dir) if report else None
        if not supervisor.finished:
            raise RuntimeError("training ended early: a callback raised StopIteration")
        return report.result() if report else None


def _load_initial_weights(config: Config, objective: Objective) -> list[str]:
    """Loads `init_from` into the model. Returns warnings about weights that did not fit."""
    assert config.init_from
    if not config.init_strict:
        return load_fitting_weights(objective.model, config.init_from, "model.")
    remedy = "To load those that fit, set init_strict=false."
    load_weights(objective.model, config.init_from, "model.", remedy)
    return []


def _validation_loader(config: Config, layout: Layout, parts: Parts, *on_errors: Any) -> Chain:
    plans = {name: parts.val_plans(config, layout, name) for name in parts.val}
    return Chain([make_loader(parts.val[n], plans[n], config, layout, *on_errors) for n in plans])


def _load_validation_sets(config: Config, layout: Layout, group: Group, parts: Parts) -> None:
    """Loads the validation sets once, so that a damaged file fails now and not after hours."""
    count = config.trainer.num_sanity_val_steps
    loader = _validation_loader(config, layout, parts, lambda: None, group)
    explain_at = time.monotonic() + 5 if layout.rank == 0 else math.inf
    with contextlib.closing(loader), restoring_global_state():
        for _batch in itertools.islice(loader, None if count == -1 else count):
            if time.monotonic() > explain_at:
                print(
                    "Loading the validation set once. To load less: trainer.num_sanity_val_steps=2"
                )
                explain_at = math.inf


def validate(config: Config, layout: Layout, parts: Parts, checkpoint: str) -> dict[str, float]:
    """Returns the scores of a checkpoint's weights on `parts.val`."""
    seconds, backend = timeout_and_backend(config.trainer, layout)
    with quiet_lightning(), process_group(layout, seconds, backend) as group:
        parts.prepare(group)
        module = Experiment(config, parts.objective, group)
        validation = Validation(parts.val, parts.metrics, group)
        trainer = build_trainer(module, layout, [validation], enable_checkpointing=False)
        load_weights(parts.objective, checkpoint)
        if isinstance(parts.objective, ModuleObjective):
            state = read_checkpoint(checkpoint, mapped=layout.strategy == "fsdp")
            parts.objective.restore(state, layout.device)
        loader = _validation_loader(config, layout, parts, lambda: None, group)
        with contextlib.closing(loader):
            trainer.validate(module, loader, verbose=False)
    return validation.scores
