"""Finds ranks that train on the same random numbers, or on the same batches, step after step."""

from collections import Counter
from typing import NamedTuple

import torch

from ...places import Place, calling_library, stack, user_line
from ...simulator.events import OpRan
from ...watching.link import link
from ...watching.report import warning
from ...watching.run import Judge, Process, Run, RunEnded
from ..fingerprints import batch_digest, batched, has_values
from ..training import BackwardPass, ModelCalled, Training
from .seeds import Seeding, SeedProbe

WATCHED_PASSES = 32
NO_NOISE = ("randperm", "_scaled_dot_product", "mkldnn_rnn")  # torch tags these as random too
# For each group of replicas and each line, the consecutive passes in which the ranks were equal.
Streaks = Counter[tuple[tuple[int, ...], Place]]


class PassInputs(NamedTuple):
    """Digests of what went into one backward pass."""

    ranks: tuple[int, ...]
    number: int
    noise: dict[Place, int]
    batch: tuple[Place, int] | None
    seeding: Seeding
    is_in_library: bool  # a library runs the loop, so a draw in its layers has no line of its own


class NoiseProbe:
    def __init__(self, training: Training, seeds: SeedProbe, sees_batches: bool) -> None:
        self.training, self.seeds, self.sees_batches = training, seeds, sees_batches
        self.draws: dict[Place, tuple[int, int]] = {}  # each line's first draw: (rows, hash)
        self.batch: tuple[Place, int] | None = None

    @property
    def is_on(self) -> bool:
        return self.training.passes < WATCHED_PASSES and len(link.ranks) > 1

    def on_op(self, event: OpRan) -> None:
        if event.is_random and self.is_on and not event.name.startswith(NO_NOISE):
            drawn = event.outputs[-1]  # dropout's mask comes last
            is_noise = (
                has_values(drawn) and drawn.dim() and not isinstance(drawn, torch.nn.Parameter)
            )
            if is_noise and (place := user_line()) not in self.draws:
                self.draws[place] = len(drawn), batch_digest(drawn)

    def on_call(self, event: ModelCalled) -> None:
        if self.is_on and self.sees_batches and self.batch is None:
            with torch._C.DisableTorchFunction():
                data = [t for t in batched(event.inputs, depth=4) if not t.requires_grad]
            is_known = data and all(map(has_values, data))
            self.batch = (event.place, batch_digest(data)) if is_known else None

    def on_backward(self, event: BackwardPass) -> None:
        """Sends the hashes of this pass's batch and random draws."""
        if self.is_on and len(peers := self.training.peers) > 1:
            # Only per-sample noise must differ. Ranks may share other draws on purpose.
            rows = self.training.rows
            noise = {
                place: drawn
                for place, (length, drawn) in self.draws.items()
                if length == rows and rows > 1
            }
            passes, seeding = self.training.passes, self.seeds.latest
            modules = {frame.f_globals.get("__name__") for frame, _ in stack()}
            is_in_trainer = "transformers.trainer" in modules
            if calling_library() == "lightning":  # whose seeds precede the ranks
                seeding = seeding._replace(library="lightning")
            elif seeding.library == "transformers" and not is_in_trainer:  # only its set_seed
                seeding = seeding._replace(library="")
            is_in_library = is_in_trainer or user_line() in noise
            link.send(PassInputs(peers, passes, noise, self.batch, seeding, is_in_library))
        self.draws, self.batch = {}, None


class NoiseJudge(Judge):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.noise: Streaks = Counter()
        self.batches: Streaks = Counter()
        self.latest: PassInputs | None = None

    def on_pass(self, event: PassInputs, sender: Process) -> None:
        if passes := self.collect(sender, event.ranks, event.number, event):
            self.latest = event
            for place, drawn in event.noise.items():
                is_equal = all(each.noise.get(place) == drawn for each in passes)
                _extend(self.noise, (event.ranks, place), is_equal)
            if event.batch:
                place, is_equal = event.batch[0], all(e.batch == event.batch for e in passes)
                _extend(self.batches, (event.ranks, place), is_equal)

    def on_end(self, event: RunEnded, sender: None) -> None:
        is_explained = any(finding.kind == "overlap" for finding in self.run.report.findings)
        if (place := _always_equal(self.batches)) and not is_explained:
            message = "Every rank trains on the same batch in every step, so more GPUs add nothing."
            fix = "Give each rank its own part of the data, or draw batches with seed + rank."
            self.run.add(warning("overlap", _always_equal(self.noise) or place, message, fix))
        elif (place := _always_equal(self.noise)) and self.latest:
            message = "Every rank draws the same random numbers here, although its samples differ."
            seeding = self.latest.seeding
            if self.latest.is_in_library and seeding.place:
                message = "This gives every rank one seed, so all of them draw the same dropout."
                place = seeding.place
            self.run.add(warning("same_noise", place, message, seeding.fix))


def _extend(streaks: Streaks, key: tuple[tuple[int, ...], Place], is_equal: bool) -> None:
    streaks[key] = streaks[key] + 1 if is_equal else 0


def _always_equal(streaks: Streaks) -> Place | None:
    return next((place for (_, place), streak in streaks.items() if streak >= 3), None)
