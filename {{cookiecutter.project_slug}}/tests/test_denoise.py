import pytest
import torch
from PIL import Image

EXAMPLE = "{{ cookiecutter.project_slug }}.data.denoise"
denoise = pytest.importorskip(EXAMPLE, reason="the example's dataset has been removed")


def test_a_sample_is_a_clean_crop_and_its_noisy_copy(tmp_path):
    Image.new("L", (40, 90), 51).save(tmp_path / "grey.png")
    noisy, clean = denoise.NoisyPictures(tmp_path, noise=0.1, crop=64)[0]
    torch.testing.assert_close(clean, torch.full((3, 64, 64), 0.2))
    assert (noisy - clean).std().item() == pytest.approx(0.1, rel=0.05)
