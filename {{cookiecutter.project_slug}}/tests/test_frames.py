import pytest
from PIL import Image

EXAMPLE = "{{ cookiecutter.project_slug }}.data.frames"
frames = pytest.importorskip(EXAMPLE, reason="the example's dataset has been removed")


def test_samples_follow_natural_order_and_stay_within_a_clip(tmp_path):
    for clip, numbers in {"a": range(7, 13), "b": range(98, 103)}.items():
        (tmp_path / clip).mkdir()
        for number in numbers:
            Image.new("L", (4, 4), number).save(tmp_path / clip / f"frame{number}.png")
    seen = [
        [round(255 * frame.mean().item()) for frame in (*before, target)]
        for before, target in frames.Clips(tmp_path)
    ]
    assert seen == [[7, 8, 9, 10, 11], [8, 9, 10, 11, 12], [98, 99, 100, 101, 102]]
