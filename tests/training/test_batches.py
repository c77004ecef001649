"""Which samples each step gets, and how they are cut into micro-batches."""

from collections import Counter

import pytest
import torch

import mine
from devicesafe.engine.config import Config
from devicesafe.engine.config.schema import TrainerConfig
from devicesafe.engine.training.devices.layout import Layout
from devicesafe.engine.training.loading.batches import TrainingPlans
from devicesafe.engine.training.loading.samples import Samples


@pytest.fixture
def micro_batches(monkeypatch):
    """For each step, the sample indices of every micro-batch, from 41 samples in batches of 8."""

    def collect(steps, devices=1, strategy="ddp", accumulate=1, **settings):
        config = Config(trainer=TrainerConfig(accumulate_grad_batches=accumulate), **settings)
        layout = Layout(strategy, "cpu", devices, 1)
        by_step = [[] for _ in steps]
        pass_counts = set()
        for rank in range(layout.processes):
            monkeypatch.setenv("RANK", str(rank))
            plans = list(TrainingPlans(config, layout, 41, steps))
            pass_counts.add(tuple(len(plan.passes) for plan in plans))
            for found, plan in zip(by_step, plans, strict=True):
                parts = [part for one_pass in plan.passes for part in one_pass if part.rows]
                found += [[plan.indices[position] for position in part.positions] for part in parts]
        assert len(pass_counts) == 1, "ranks with unequal passes would wait for each other"
        return [sorted(found) for found in by_step]

    return collect


def joined(steps):
    return [sorted(index for part in step for index in part) for step in steps]


def test_each_epoch_has_each_sample_once_in_a_new_order(micro_batches):
    steps = joined(micro_batches(range(12)))
    assert [len(batch) for batch in steps] == [8, 8, 8, 8, 8, 1] * 2
    for epoch in (steps[:6], steps[6:]):
        assert Counter(index for batch in epoch for index in batch) == Counter(range(41))
    assert steps[:6] != steps[6:]
    assert steps != joined(micro_batches(range(12), seed=1))


@pytest.mark.parametrize("strategy", ["ddp", "dp"])
@pytest.mark.parametrize(("devices", "accumulate", "start"), [(2, 1, 0), (4, 2, 3), (1, 8, 6)])
def test_batches_depend_only_on_the_step(micro_batches, strategy, devices, accumulate, start):
    split = micro_batches(range(start, 14), devices, strategy, accumulate)
    assert joined(split) == joined(micro_batches(range(14)))[start:]


@pytest.mark.parametrize(("strategy", "devices"), [("ddp", 2), ("ddp", 4), ("dp", 2)])
def test_micro_batch_size_fixes_the_split(micro_batches, strategy, devices):
    alone = micro_batches(range(7), micro_batch_size=2)
    assert [len(part) for part in alone[0]] == [2, 2, 2, 2]
    assert micro_batches(range(7), devices, strategy, micro_batch_size=2) == alone


def test_drop_last(micro_batches):
    assert [len(batch) for batch in joined(micro_batches(range(7), drop_last=True))] == [8] * 7


def test_augmentation_follows_from_seed_epoch_and_index():
    def draw(indices, seed):
        inputs, _ = Samples(mine.Points(9, jitter=1)).load(indices, seed)
        return inputs[-1]

    assert torch.equal(draw([5], (0, 0)), draw([2, 7, 5], (0, 0)))
    assert not torch.equal(draw([5], (0, 0)), draw([5], (0, 1)))
    assert not torch.equal(draw([5], (0, 0)), draw([5], (1, 0)))
