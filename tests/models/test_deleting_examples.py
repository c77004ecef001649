"""A project works without the files that are marked as safe to delete."""

import sys

import pytest

from rendering import SLUGS, render
from running import python, run

UNUSED_BY_ALL = ["losses/gradient.py", "models/affine_warp.py", "models/layers.py"]
UNUSED = {
    "denoise": [*UNUSED_BY_ALL, "losses/segmentation.py"],
    "frames": [*UNUSED_BY_ALL, "losses/segmentation.py"],
    "pairs": [*UNUSED_BY_ALL, "losses/segmentation.py"],
    "segment": [*UNUSED_BY_ALL, "losses/fused_gradient.py"],
}


def project_without_examples(task, tmp_path, monkeypatch):
    folder = render(tmp_path, task=task)
    for name in UNUSED[task]:
        file = folder / "src/my_experiment" / name
        assert "Safe to delete" in file.read_text()
        file.unlink()
    monkeypatch.setenv("PYTHONPATH", str(folder / "src"))
    monkeypatch.chdir(folder)


@pytest.mark.exhaustive
@pytest.mark.parametrize("task", SLUGS)
def test_it_imports_and_lints(task, tmp_path, monkeypatch):
    project_without_examples(task, tmp_path, monkeypatch)
    run([sys.executable, "-c", "import my_experiment.losses, my_experiment.models"])
    run(python("check", package="ruff"))
    run(python("format", "--check", package="ruff"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("task", ["denoise", "segment"])
def test_it_types_trains_and_passes_its_tests(task, tmp_path, monkeypatch):
    """The project's own tests train its default config."""
    project_without_examples(task, tmp_path, monkeypatch)
    run(python(package="mypy"), timeout=900)
    report = run(python("-q", "-rp", package="pytest"), timeout=900).stdout
    assert "PASSED tests/test_same_result.py" in report
    assert "PASSED tests/test_smoke.py" in report
