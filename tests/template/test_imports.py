"""Imports run one way, and a project uses only the library's public names."""

import ast
import graphlib
import importlib
import importlib.util
import sys
from collections import defaultdict

import pytest

from rendering import REPO, SLUGS, project
from running import run

PUBLIC = ["devicesafe", "devicesafe.engine", "devicesafe.images"]
CHECKER = {"simulator", "checker", "detectors", "watching", "comparing", "entering"}
IMAGES = {"torch", "numpy", "PIL", "filelock", "tifffile", "imagecodecs", "av", "pillow_heif"}


def imports(source):
    """Yields (module, what it imports) by dotted names, also from inside functions."""
    for file in source.rglob("*.py"):
        parts = file.relative_to(source).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((".".join(parts), alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                name = "." * node.level + (node.module or "")
                base = importlib.util.resolve_name(name, ".".join(parts[:-1]))
                yield from ((".".join(parts), f"{base}.{alias.name}") for alias in node.names)


LIBRARY = [pair for pair in imports(REPO / "src") if pair[0].startswith("devicesafe.")]


def part_of(name):
    """Such as "engine" within the library, or "torch" outside it."""
    top, *below = name.split(".")
    return below[0] if top == "devicesafe" and below else top


def test_no_two_files_or_folders_import_each_other():
    """Not through others either. In each folder, a subfolder counts as one."""
    graph = defaultdict(set)
    for module, name in LIBRARY:
        ours, theirs = module.split("."), name.split(".")
        depth = next((n for n, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), 0)
        if depth:
            place = REPO.joinpath("src", *theirs[: depth + 1])
            is_module = place.is_dir() or place.with_suffix(".py").exists()
            imported = [*theirs[:depth], theirs[depth] if is_module else "__init__"]
            graph[".".join(ours[: depth + 1])].add(".".join(imported))
    assert "devicesafe.engine.config" in graph["devicesafe.engine.training"]
    graphlib.TopologicalSorter(graph).prepare()


def test_each_part_needs_only_its_own_extra():
    for module, name in LIBRARY:
        outside = {name.partition(".")[0]} - sys.stdlib_module_names - {"devicesafe"}
        if part_of(module) == "images":
            assert outside <= IMAGES, module
            assert part_of(name) not in {"engine", *CHECKER}, module
        elif part_of(module) == "engine":
            uses_checker = part_of(name) in CHECKER or name == "devicesafe"
            assert not uses_checker or module.startswith("devicesafe.engine.commands."), module
        else:
            assert outside <= {"pytest" if "pytest" in module else "torch"}, module
            assert part_of(name) not in ("engine", "images"), module


@pytest.mark.parametrize("task", SLUGS)
def test_a_project_imports_only_public_names_and_names_no_device(task):
    public = {f"{each}.{n}" for each in PUBLIC for n in importlib.import_module(each).__all__}
    others = {"torch", "torchmetrics", "numpy", "PIL", SLUGS[task], *sys.stdlib_module_names}
    for module, name in imports(project(task) / "src"):
        assert name in public or part_of(name) in others, module
    for module, name in imports(project(task) / "tests"):
        assert name in public or not name.startswith("devicesafe"), module
    for file in project(task).glob("src/**/*.py"):
        assert "cuda" not in file.read_text(), file


@pytest.mark.parametrize(
    ("statement", "unloaded"),
    [
        ("from devicesafe import *", ["lightning", "omegaconf", "PIL"]),
        ("import demo.models, demo.losses, demo.data.denoise", ["lightning", "omegaconf"]),
        ("import demo", ["torch", "devicesafe.simulator"]),
    ],
)
def test_what_an_import_leaves_unloaded(statement, unloaded):
    loaded = run([sys.executable, "-c", f"import sys; {statement}; print(*sys.modules)"]).stdout
    assert set(loaded.split()).isdisjoint(unloaded)


@pytest.mark.parametrize(
    ("part", "missing", "extra"), [("engine", "omegaconf", "train"), ("images", "PIL", "images")]
)
def test_a_missing_extra_gives_the_install_command(part, missing, extra):
    script = f"import sys; sys.modules['{missing}'] = None; import devicesafe.{part}"
    assert f'pip install ".[{extra}]"' in run([sys.executable, "-c", script], status=1).stderr
