"""Fixtures that put a test in the place of someone who has just generated a project."""

import re
from pathlib import Path

import pytest

from installing import copy_repo, isolate_cookiecutter, make_venv
from rendering import render


@pytest.fixture
def template(tmp_path, monkeypatch):
    """The working tree as a git repository, in an otherwise empty working directory."""
    monkeypatch.chdir(tmp_path)
    isolate_cookiecutter(tmp_path, monkeypatch)
    return copy_repo(tmp_path / "template")


@pytest.fixture
def enter_project(tmp_path, monkeypatch):
    """Generates a project and changes into it. Returns the variables of its active `.venv`."""

    def enter(task="denoise", steps=2, crop=16):
        monkeypatch.chdir(render(tmp_path, task=task))
        config = Path("configs/default.yaml")
        text = re.sub(r"max_steps: \d+", f"max_steps: {steps}", config.read_text())
        config.write_text(re.sub(r"crop: \d+", f"crop: {crop}", text) if crop else text)
        return make_venv(".venv") | {"PYTHONPATH": "src"}

    return enter
