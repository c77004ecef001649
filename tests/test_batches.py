from collections import Counter

import pytest
import torch

import mine
from demo.training.batches import Shares, collate


def batches(steps, ranks=1, accumulate=1, seed=0):
    hands = [list(Shares(41, 8, steps, rank, ranks, accumulate, seed)) for rank in range(ranks)]
    assert {len(hand) for hand in hands} == {len(steps) * accumulate}
    return [
        sorted(
            i
            for hand in hands
            for share in hand[at : at + accumulate]
            for i in share.indices[: share.rows]
        )
        for at in range(0, len(steps) * accumulate, accumulate)
    ]


def test_each_epoch_has_each_sample_once_in_a_new_order():
    steps = batches(range(12))
    assert [len(batch) for batch in steps] == [8, 8, 8, 8, 8, 1] * 2
    for epoch in (steps[:6], steps[6:]):
        assert Counter(index for batch in epoch for index in batch) == Counter(range(41))
    assert steps[:6] != steps[6:]
    assert steps != batches(range(12), seed=1)


@pytest.mark.parametrize(("ranks", "accumulate", "start"), [(2, 1, 0), (4, 2, 3), (1, 8, 6)])
def test_batches_depend_only_on_the_step(ranks, accumulate, start):
    assert batches(range(start, 14), ranks, accumulate) == batches(range(14))[start:]


def test_drop_last():
    shares = list(Shares(41, 8, range(6), seed=0, drop_last=True))
    assert [(share.total, share.epoch) for share in shares] == [(8, 0)] * 5 + [(8, 1)]


def test_augmentation_follows_from_seed_epoch_and_index():
    def draw(indices, key):
        return collate(mine.Points(9, jitter=1), indices, key)[0][-1]

    assert torch.equal(draw([5], (0, 0)), draw([2, 7, 5], (0, 0)))
    assert not torch.equal(draw([5], (0, 0)), draw([5], (0, 1)))
    assert not torch.equal(draw([5], (0, 0)), draw([5], (1, 0)))
