"""Generates projects from the template."""

from importlib.util import find_spec
from pathlib import Path

from cookiecutter.main import cookiecutter

from devicesafe.engine.package import Package

REPO = Path(__file__).parents[2]
TEMPLATE = REPO / "{{cookiecutter.project_slug}}"
MANUAL = REPO / "docs"
SLUGS = {
    "denoise": "demo",
    "frames": "demo_frames",
    "segment": "demo_segment",
    "pairs": "demo_pairs",
}


DEMO = Package("demo", "demo.objective.Objective")


def render(folder, **answers):
    options = {"no_input": True, "default_config": True, "output_dir": str(folder)}
    return Path(cookiecutter(str(REPO), extra_context=answers, **options))


def contents(folder):
    """The bytes of every file in the folder, by relative path."""
    files = [file for file in Path(folder).rglob("*") if file.is_file()]
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def project(task):
    """The folder that conftest.py rendered for this task. Tests must not write to it."""
    return Path(find_spec(SLUGS[task]).origin).parents[2]


def own_config(task):
    """Arguments that run the task's default config from any folder."""
    roots = [f"data.{split}.root={project(task)}/samples/{split}" for split in ("train", "val")]
    return [f"--config={project(task)}/configs/default.yaml", *roots]
