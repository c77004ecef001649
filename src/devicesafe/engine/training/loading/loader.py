"""Loads the samples that a plan names, and collates each micro-batch."""

import itertools
import pickle
import signal
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from torch.utils.data import DataLoader, Dataset

from ....failures import Failure, InputError
from ...config import Config
from ...system.signals import STOP_SIGNALS
from ..devices.group import Group
from ..devices.layout import Layout
from .batches import Batch, BatchPlan, MicroBatch, TrainingPlans
from .samples import Samples


class CannotPickle(InputError):
    """Workers that are spawned, and not forked, cannot receive the dataset."""


@dataclass
class _Batches(Dataset):
    """A dataset indexed by plans, so that a worker loads a whole batch at a time."""

    samples: Samples

    def __getitem__(self, plan: BatchPlan) -> Batch:
        def load(micro_batch: MicroBatch) -> MicroBatch:
            indices = [plan.indices[position] for position in micro_batch.positions]
            draws = micro_batch.positions if plan.may_repeat else None
            try:
                input, target = self.samples.load(indices, plan.sample_seed, draws)
            except Exception as error:
                dataset = type(self.samples.dataset).__name__
                error.add_note(f"It came from loading the samples {indices} of {dataset}.")
                raise
            return micro_batch.holding(input, target)

        passes = [[load(part) for part in one_pass] for one_pass in plan.passes]
        return Batch(passes, len(plan.indices), plan.seed, plan.place)


class Loader:
    """A DataLoader that carries on when a worker dies.

    When a worker fails, this process loads the batch itself. A bug in the dataset then raises here,
    with its own traceback. If the batch loads, the worker itself was the problem: `on_worker_death`
    is called, so that the run can finish its step and save.

    If any rank of `group` cannot load a batch, they all call `on_failure` and then raise. That
    saves the run, and returns the remedy for the message.
    """

    def __init__(
        self,
        samples: Samples,
        plans: TrainingPlans | list[BatchPlan],
        config: Config,
        layout: Layout,
        on_worker_death: Callable[[], object] = lambda: None,
        group: Group | None = None,
        on_failure: Callable[[], str] = lambda: "",
    ) -> None:
        self.group, self.on_failure = group or Group(), on_failure
        self.samples, self.plans, self.on_worker_death = samples, plans, on_worker_death
        self.config, self.layout = config, layout
        self.iterator: Any = None
        self.workers_failed = False
        self.data_loader = self._data_loader(
            batch_size=None,
            collate_fn=_unchanged,
            worker_init_fn=partial(_ignore_stop_signals, config.trainer.timeout),
        )

    def _data_loader(self, **options: Any) -> DataLoader:
        return DataLoader(
            _Batches(self.samples),
            sampler=self.plans,
            num_workers=self.config.workers,
            persistent_workers=self.config.workers > 0,
            pin_memory=self.layout.accelerator == "cuda",
            **options,
        )

    def __len__(self) -> int:
        return len(self.plans)

    def __iter__(self) -> Iterator[Batch]:
        batches = self._batches()
        for _ in range(len(self)):
            failure = None
            try:
                batch = next(batches)
            except CannotPickle:
                raise
            except Exception as error:
                failure = error
            if self.group.any([failure is not None])[0]:
                self._fail(failure)
            yield self._accept(batch)

    def _accept(self, loaded: Any) -> Batch:
        """Called once every rank has loaded its part."""
        return loaded

    def _fail(self, error: Exception | None) -> NoReturn:
        """Raises on every rank. An error in the user's code keeps its traceback."""
        own = error
        if error and not isinstance(error, Failure):
            own = Failure(" ".join([f"{error!r}.", *getattr(error, "__notes__", [])]))
        first = next(filter(None, self.group.all_gather(own and (type(own), str(own)))))
        remedy = self.on_failure()
        if error is own:
            kind, message = first
            raise kind(f"{message} {remedy}".rstrip()) from None
        assert error
        error.add_note(remedy)
        raise error

    def _batches(self) -> Iterator[Any]:
        return self._load()

    def _load(self) -> Iterator[Any]:
        loaded = 0
        if not self.workers_failed:
            try:
                for batch in self._start():
                    loaded += 1
                    yield batch
                return
            except Exception as error:
                if self.data_loader.num_workers == 0 or isinstance(error, CannotPickle):
                    raise
            self.workers_failed = True
            self.close()
        for batch in self._load_here(loaded):
            self.on_worker_death()
            yield batch

    def _load_here(self, loaded: int) -> Iterator[Any]:
        """Loads the rest in this process."""
        batches = _Batches(self.samples)
        return (batches[plan] for plan in itertools.islice(self.plans, loaded, None))

    def close(self) -> None:
        """Ends the workers now. torch would wait until nothing refers to their iterator."""
        if self.data_loader.num_workers and self.iterator is not None:
            self.iterator._shutdown_workers()

    def _start(self) -> Iterator[Batch]:
        """Starts the workers without torch's SIGCHLD handler, which would raise in mid-step."""
        number = getattr(signal, "SIGCHLD", None)
        handler = signal.getsignal(number) if number else None
        try:
            self.iterator = iter(self.data_loader)
        except (pickle.PicklingError, AttributeError, TypeError) as error:  # pickle raises all
            if not self.data_loader.num_workers:
                raise
            raise CannotPickle(
                f"{type(self.samples.dataset).__name__} or data.collate cannot be pickled, "
                f"which spawned data workers need ({error}). Replace lambdas and local functions "
                "with module-level ones, open files in __getitem__, or set workers=0."
            ) from None
        if number and signal.getsignal(number) is not handler:
            signal.signal(number, handler)
        return self.iterator


class Chain:
    """The loaders of all validation sets as one, since Lightning would number several."""

    def __init__(self, loaders: list[Loader]) -> None:
        self.loaders = loaders

    def __len__(self) -> int:
        return sum(map(len, self.loaders))

    def __iter__(self) -> Iterator[Batch]:
        return itertools.chain.from_iterable(self.loaders)

    def close(self) -> None:
        for loader in self.loaders:
            loader.close()


def _unchanged(batch: Any) -> Any:
    return batch


def _ignore_stop_signals(seconds: int, worker: int) -> None:
    """Keeps a worker alive through stop signals, since its rank needs batches until it has saved.

    After SIGTERM the worker still ends, `seconds` later.
    """
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if sys.platform != "win32":  # where no other process can send SIGTERM
        signal.signal(signal.SIGTERM, lambda *_: signal.alarm(seconds))
