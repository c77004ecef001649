import numpy as np
import pytest
from PIL import Image

EXAMPLE = "{{ cookiecutter.project_slug }}.data.segment"
segment = pytest.importorskip(EXAMPLE, reason="the example's dataset has been removed")


def test_all_three_targets_come_from_the_mask(tmp_path):
    row = np.array([[0, 0, 2, 2, 255]], dtype=np.uint8)
    for folder in ("images", "masks"):
        (tmp_path / folder).mkdir()
        Image.fromarray(row).save(tmp_path / folder / "a.png")
    dataset = segment.MaskedPictures(tmp_path, classes=2, ignore=255, augment=False)
    _, (mask, distance, existence) = dataset[0]
    assert mask.tolist() == [[0, 0, 2, 2, -1]]
    assert distance.tolist() == [[[0, 0, 0, 0, 0]], [[6.5, 7.5, 8.5, 8.5, 7.5]]]
    assert existence.tolist() == [0, 1]
