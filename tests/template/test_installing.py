"""Each way of installing, from outside the checkout, ends in a trained project."""

import os
import shutil
from pathlib import Path

import pytest

from installing import commit_all, copy_repo, isolate_cookiecutter, make_venv
from rendering import REPO, project, render
from running import python, run, summary

exhaustive = pytest.mark.exhaustive
SHORT = ["train", "trainer.max_steps=1", "data.val.crop=32"]
PIP = ["python", "-m", "pip", "install", "--quiet"]
UV = python("pip", "install", "--quiet", "--python=../env", package="uv")


@pytest.fixture
def template(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    isolate_cookiecutter(tmp_path, monkeypatch)
    return copy_repo(tmp_path / "template")


def assert_trains(folder="my_experiment"):
    run(python(*SHORT, package="my_experiment"), cwd=folder, env=os.environ | {"PYTHONPATH": "src"})
    assert summary(f"{folder}/runs/default")["steps"] == 1


@exhaustive
def test_from_a_git_url(template):
    run(python(f"git+file://{template}", "--no-input", package="cookiecutter"))
    assert_trains()


@pytest.mark.parametrize("kind", ["whl", pytest.param("tar.gz", marks=exhaustive)])
def test_from_our_own_package(template, kind):
    run(
        python(template, "--outdir=dist", "--no-isolation", package="build")
    )  # sdist, then its wheel
    env = make_venv("env")
    run([*PIP, *Path("dist").glob(f"*.{kind}")], env=env)
    run(["cookiecutter-devicesafe", "--no-input", "task=segment"], env=env)

    def files(folder):
        return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}

    assert files(Path("my_experiment")) == files(render("direct", task="segment"))
    assert_trains()
    case = REPO / "tests/devicesafe/cases/forum_gradient_filters.py"
    command = ["devicesafe", "check", f"{case}:Broken", "--inputs", f"{case}:inputs"]
    assert ".cuda()" in run(command, status=1, env=env).stdout
    shutil.copy(REPO / "tests/devicesafe/scripts/marked_tests.py", "test_marked.py")
    command = ["python", "-m", "pytest", "--strict-markers", "test_marked.py", "-k", "fixture"]
    assert "1 passed" in run(command, env=env).stdout  # the wheel has registered its plugin


@pytest.mark.parametrize(
    ("installer", "borrow"),
    [
        pytest.param([*PIP, "."], True, id="pip, wheel"),
        pytest.param([*PIP, "-e", "."], True, id="pip, editable", marks=exhaustive),
        pytest.param([*UV, "--no-deps", "-e", "."], True, id="uv, editable"),
        # From nothing, which shows that the declared dependencies are enough.
        pytest.param([*UV, "."], False, id="uv, wheel", marks=exhaustive),
    ],
)
def test_the_generated_project_installs(tmp_path, installer, borrow):
    folder, env = render(tmp_path), make_venv(tmp_path / "env", borrow)
    run(installer, cwd=folder, env=env, timeout=1200)
    if "-e" not in installer:
        shutil.rmtree(folder / "src")
    run(["my_experiment", *SHORT], cwd=folder, env=env)
    assert summary(folder / "runs/default")["steps"] == 1
    shutil.rmtree(tmp_path / "env")  # several GB with a CUDA build


def test_cruft_brings_changes_and_keeps_edits(template):
    run(python("create", template, "--no-input", package="cruft"))
    ours, theirs = Path("my_experiment/configs/default.yaml"), next(template.rglob("denoise.yaml"))
    ours.write_text(ours.read_text().replace("width: 16", "width: 4"))
    commit_all("my_experiment")
    theirs.write_text(theirs.read_text().replace("every_n_steps: 100", "every_n_steps: 77"))
    with next(template.rglob("unet.py")).open("a") as file:
        file.write("# a later change\n")
    commit_all(template)
    run(python("update", "--skip-apply-ask", package="cruft"), cwd="my_experiment")
    assert "width: 4" in ours.read_text()
    assert "every_n_steps: 77" in ours.read_text()
    assert "a later change" in Path("my_experiment/src/my_experiment/models/unet.py").read_text()
    assert_trains()


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_workflows_are_valid():
    files = [folder / ".github/workflows/ci.yml" for folder in (REPO, project("denoise"))]
    assert run(["actionlint", *files]).stdout == ""
