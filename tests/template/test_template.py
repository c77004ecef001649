"""What cookiecutter renders, for every answer."""

import ast
import json
import re
import subprocess
import sys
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
    # The project leaves devicesafe out, so it is named here.
    everything = ["--no-force-exclude", ".", *folder.glob("src/*/devicesafe/**/*.py")]
    run(python("check", *everything, package="ruff"), cwd=folder)
    run(python("format", "--check", *everything, package="ruff"), cwd=folder)


def test_source_is_typed(tmp_path):
    packages = [render(tmp_path, project_slug=task, task=task) / "src" / task for task in TASKS]
    for package in packages[1:]:  # the tasks differ only here, so one pass covers them all
        for module in (package / "data").glob("*.py"):
            module.replace(packages[0] / "data" / module.name)
    # The repo's settings are the project's, without the exception for devicesafe.
    run(python("--config-file", REPO / "pyproject.toml", packages[0], package="mypy"), cwd=tmp_path)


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


def imports(file, package):
    """Outside packages by name, and the project's own parts with a leading dot."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]
        elif isinstance(node, ast.ImportFrom) and file.parents[node.level - 1] == package:
            names = [node.module] if node.module else [alias.name for alias in node.names]
            yield from (f".{name.partition('.')[0]}" for name in names)


EDITABLE = {".errors", ".counting", "torch", "torchmetrics", "numpy", "PIL"}
MAY_IMPORT = {
    **dict.fromkeys(["models", "losses", "metrics"], EDITABLE),
    "data": {
        "filelock",
        "tifffile",
        "imagecodecs",
        "av",
        "pillow_heif",
        ".sample_files",
        *EDITABLE,
    },
    "sample_files": {".errors", "torch", "numpy"},
    **dict.fromkeys(["objective", "counting", "schedulers"], EDITABLE),
    "__init__": {".commands", "torch"},
    "__main__": {".commands", ".training", ".config", ".errors"},
    "commands": {".training", ".config", ".devicesafe", ".objective", "lightning", *EDITABLE}
    | {".data", ".sample_files", "imagecodecs", "onnx", "onnxruntime", "safetensors"},
    "training": {".config", "lightning", "rich", "filelock", "yaml", ".objective", *EDITABLE}
    | {"tensorboard"},
    "config": {".errors", "omegaconf", "yaml"},
    "devicesafe": {"torch"},
    "errors": set(),
}


@pytest.mark.parametrize("task", TASKS)
def test_imports_run_one_way(task):
    package = project(task) / "src" / project(task).name
    for file in package.rglob("*.py"):
        part = file.relative_to(package).parts[0].removesuffix(".py")
        allowed = {"pytest"} if file.name == "pytest_plugin.py" else MAY_IMPORT[part]
        assert set(imports(file, package)) - sys.stdlib_module_names <= allowed, file
        if MAY_IMPORT[part] is EDITABLE or part == "data":
            assert "cuda" not in file.read_text(), file
