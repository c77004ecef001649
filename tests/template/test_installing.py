"""Each way of installing, from outside the checkout, ends in a trained project."""

import os
import shutil
from pathlib import Path

import pytest

from installing import make_venv
from rendering import REPO, contents, project, render
from running import python, run, summary

exhaustive = pytest.mark.exhaustive
SHORT = ["train", "trainer.max_steps=1", "data.val.crop=32"]
PIP = ["python", "-m", "pip", "install", "--quiet"]
UV = python("pip", "install", "--quiet", "--python=../env", package="uv")


def assert_trains(folder="my_experiment"):
    run(python(*SHORT, package="my_experiment"), cwd=folder, env=os.environ | {"PYTHONPATH": "src"})
    assert summary(f"{folder}/runs/default")["steps"] == 1


@exhaustive
def test_from_a_git_url(template):
    run(python(f"git+file://{template}", "--no-input", package="cookiecutter"))
    assert contents("my_experiment") == contents(render("direct"))
    assert_trains()


@pytest.mark.parametrize("kind", ["whl", pytest.param("tar.gz", marks=exhaustive)])
def test_from_our_own_package(template, kind):
    # This builds the sdist, and then the wheel from the sdist.
    run(python(template, "--outdir=dist", "--no-isolation", package="build"))
    env = make_venv("env")
    run([*PIP, *Path("dist").glob(f"*.{kind}")], env=env)
    run(["cookiecutter-devicesafe", "--no-input", "task=segment"], env=env)
    assert contents("my_experiment") == contents(render("direct", task="segment"))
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


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_workflows_are_valid():
    files = [folder / ".github/workflows/ci.yml" for folder in (REPO, project("denoise"))]
    assert run(["actionlint", *files]).stdout == ""
