"""Inputs that DataParallel scatters wrongly are found, and those that only look so are not."""

import pytest
import torch
from torch import nn

from devicesafe import check

OTHER_SETTINGS = ["gpu", "ddp", "dtype"]


@pytest.mark.parametrize(
    "inputs", [(torch.ones(1, 4), torch.ones(4, 2)), (torch.eye(4), torch.ones(4, 2))]
)
def test_data_parallel_is_skipped_for_inputs_without_a_batch(inputs):
    class Product(nn.Module):
        def forward(self, left, right):
            return left @ right

    report = check(Product, lambda: inputs, skip=OTHER_SETTINGS)
    assert report.findings == []
    assert "data_parallel" in report.skipped


class TakesExtra(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, extra):
        return self.function(x, extra)


def check_with_extra(function, extra):
    report = check(
        lambda: TakesExtra(function), lambda: (torch.randn(4, 8), extra), skip=OTHER_SETTINGS
    )
    assert "data_parallel" not in report.skipped
    return report.findings


@pytest.mark.parametrize(
    ("function", "extra", "message"),
    [
        (lambda x, ends: x[range(len(x)), ends[: len(x)]], [0, 1, 2, 3], "`extra` is a list"),
        (lambda x, keys: (x @ keys.T).amax(1).mean(), torch.eye(8), "splits `extra`"),
        (lambda x, state: x + state, torch.arange(64.0).view(2, 4, 8), "splits `extra`"),
    ],
)
def test_an_argument_that_data_parallel_splits_wrongly(function, extra, message):
    (finding,) = check_with_extra(function, extra)
    assert message in finding.message


@pytest.mark.parametrize(
    ("function", "extra"),
    [
        (lambda x, pads: nn.functional.pad(x[:, None], pads), [1, 0, 0, 1]),
        (lambda x, names: x + len(names[0]), ["a", "b", "c", "d"]),
    ],
)
def test_a_list_may_happen_to_be_as_long_as_the_batch(function, extra):
    assert check_with_extra(function, extra) == []


class Detector(nn.Module):
    """As torchvision's: a list of images in, and a list of dicts out."""

    def __init__(self, broadcasts=False):
        super().__init__()
        self.conv, self.channels = nn.Conv2d(3, 4, 1), 3 if broadcasts else 1

    def forward(self, images, targets=None):
        scale = images[0].new_ones(self.channels, 1, 1)
        return [{"boxes": self.conv(image * scale).flatten(1).T} for image in images]


def boxes(*counts):
    return [{"boxes": torch.rand(count, 4), "id": torch.tensor(count)} for count in counts]


@pytest.mark.parametrize(
    ("broadcasts", "targets", "outcome"),
    [
        (False, None, "to have 3 channels, but got 1"),
        (True, None, "Nothing raises"),
        (True, boxes(1, 2, 0, 5), "It then fails"),
    ],
)
def test_a_list_of_samples_under_data_parallel(broadcasts, targets, outcome):
    images = [torch.rand(3, size, 5) for size in (4, 5, 6, 7)]
    report = check(lambda: Detector(broadcasts), lambda: (images, targets), skip=OTHER_SETTINGS)
    (error,) = report.errors
    assert error.kind == "scatter"
    assert "data_parallel" not in report.skipped
    assert "`images` has an item for each sample" in error.message
    assert outcome in error.message


@pytest.mark.parametrize(("sizes", "kinds"), [((8, 8, 8, 8), []), ((4, 8, 5, 6), ["scatter"])])
def test_a_list_of_batches_is_not_taken_for_a_list_of_samples(sizes, kinds):
    class Pooled(nn.Module):
        def forward(self, levels):
            return sum(torch.cdist(level, level).mean() for level in levels)

    levels = [torch.randn(size, 4) for size in sizes]
    report = check(Pooled, lambda: (levels,), skip=OTHER_SETTINGS)
    assert [finding.kind for finding in report.findings] == kinds
    assert "data_parallel" not in report.skipped
