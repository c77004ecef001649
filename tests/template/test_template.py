"""What cookiecutter renders, for every answer."""

import json
import re
import subprocess
import tomllib

import pytest
import yaml

from rendering import REPO, project, render
from running import python, run

TASKS = json.loads((REPO / "cookiecutter.json").read_text())["task"]
NAMES = {
    "My Experiment": "my_experiment",
    'Zoë\'s "best" \\ """ net: #1 🚀': "zoe_s_best_net_1",
    "🚀": "my_experiment",
    "3D " + "very " * 20: "project_3d_very_very_very_very_very_very_very_ve",
}


def cookiecutter(folder, *arguments):
    arguments = [REPO, "--no-input", "--default-config", "-o", folder, *arguments]
    return subprocess.run(
        python(*arguments, package="cookiecutter"), capture_output=True, text=True
    )


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("name", NAMES, ids=NAMES.values())
def test_every_answer_renders_clean_files(tmp_path, task, name):
    folder = render(tmp_path, project_name=name, task=task)
    assert folder.name == NAMES[name]
    metadata = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    assert metadata["description"] == name.strip()
    for file in folder.rglob("*.*"):
        if file.is_file() and file.suffix not in (".png", ".jpg"):
            assert not re.search(r"{{ ?cookiecutter|{%", file.read_text()), file
        if file.suffix in (".yaml", ".yml"):
            assert yaml.safe_load(file.read_text())
    run(python("check", package="ruff"), cwd=folder)
    run(python("format", "--check", package="ruff"), cwd=folder)


def test_source_is_typed(tmp_path):
    packages = [render(tmp_path, project_slug=task, task=task) / "src" / task for task in TASKS]
    for package in packages[1:]:  # the tasks differ only here, so one pass covers them all
        for module in (package / "data").glob("*.py"):
            module.replace(packages[0] / "data" / module.name)
    run(python(package="mypy"), cwd=packages[0].parents[1])


@pytest.mark.parametrize("task", TASKS)
def test_only_the_chosen_task_is_kept(task):
    folder = project(task)
    assert [file.name for file in (folder / "configs").iterdir()] == ["default.yaml"]
    assert {file.name for file in (folder / "samples").iterdir()} == {"train", "val", "SOURCES.md"}
    assert sum(file.stat().st_size for file in (folder / "samples").rglob("*")) < 2_000_000
    for other in TASKS:
        assert (folder / f"src/{folder.name}/data/{other}.py").exists() == (other == task)
        assert (folder / f"tests/test_{other}.py").exists() == (other == task)


@pytest.mark.parametrize(
    ("slug", "reason"),
    [
        ("my-net", "not a package name"),
        ("2fast", "not a package name"),
        ("it's", "not a package name"),
        ("class", "keyword"),
        ("random", "standard module"),
        ("torch", "dependency"),
        ("PIL", "dependency"),
    ],
)
def test_a_bad_slug_is_refused(tmp_path, slug, reason):
    done = cookiecutter(tmp_path, f"project_slug={slug}")
    assert done.returncode == 1
    assert reason in done.stderr.splitlines()[0]
    assert not list(tmp_path.iterdir())


def test_a_non_empty_target_is_left_alone(tmp_path):
    (tmp_path / "my_experiment").mkdir()
    (tmp_path / "my_experiment/Makefile").write_text("mine")
    assert "is not empty" in cookiecutter(tmp_path, "--overwrite-if-exists").stderr
    assert [file.read_text() for file in (tmp_path / "my_experiment").iterdir()] == ["mine"]


@pytest.mark.parametrize("task", TASKS)
def test_the_project_is_thin(task):
    lines = sum(len(file.read_text().splitlines()) for file in project(task).glob("src/**/*.py"))
    assert lines < 900
    (dataset,) = project(task).glob(f"src/*/data/{task}.py")
    assert len(dataset.read_text().splitlines()) <= 50
