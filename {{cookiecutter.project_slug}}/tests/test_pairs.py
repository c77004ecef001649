import pytest
import torch
from PIL import Image

EXAMPLE = "{{ cookiecutter.project_slug }}.data.pairs"
pairs = pytest.importorskip(EXAMPLE, reason="the example's dataset has been removed")


def test_a_sample_shows_the_same_part_of_both_images(tmp_path):
    small = Image.effect_noise((40, 50), sigma=60)
    for folder, image in (("inputs", small), ("targets", small.resize((80, 100), Image.NEAREST))):
        (tmp_path / folder).mkdir()
        image.save(tmp_path / folder / "noise.png")
    dataset = pairs.ImagePairs(tmp_path, scale=2, crop=16)
    for _ in range(8):
        input, target = dataset[0]
        assert input.shape == (3, 16, 16)
        torch.testing.assert_close(target[:, ::2, ::2], input)
