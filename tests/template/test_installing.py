"""Each way of generating a project pins the library, and gives a project that installs."""

import shutil
import tomllib
from pathlib import Path
from urllib.parse import quote

import pytest

from installing import make_venv
from pages import shell
from rendering import REPO, contents, project, render
from running import python, run, summary

exhaustive = pytest.mark.exhaustive
SHORT = "train trainer.max_steps=1 data.val.crop=32"
UV = " ".join(python("pip", "install", "--quiet", "--python=$VIRTUAL_ENV", package="uv"))
GITHUB = "https://github.com/someone/cookiecutter-devicesafe.git"
BUILD = " ".join(python("--outdir=dist", "--no-isolation", "template", package="build"))
FROM_PACKAGE = "cookiecutter-devicesafe --no-input"
# The commands, and the pin that they must write.
WAYS = {
    "gh": ("cookiecutter gh:someone/cookiecutter-devicesafe --no-input", f"git+{GITHUB}@COMMIT"),
    "cruft": (f"cruft create {GITHUB} --no-input", f"git+{GITHUB}@COMMIT"),
    "clone": ("cookiecutter template --no-input", "git+file://localhost/HERE/template@COMMIT"),
    "git URL": (
        "cookiecutter git+file://$PWD/template --no-input",
        "git+file://localhost/HERE/template@COMMIT",
    ),
    "wheel": (
        f"{BUILD} && pip install dist/*.whl && {FROM_PACKAGE}",  # built from the sdist
        "file:///HERE/dist/WHEEL",
    ),
}
FURTHER_WAYS = {
    "token": (
        "cookiecutter git+https://me:made-up@example.invalid/template.git --no-input",
        "git+https://example.invalid/template.git@COMMIT",
    ),
    "ssh": (
        "cookiecutter git@example.invalid:someone/template.git --no-input",
        "git+ssh://git@example.invalid/someone/template.git@COMMIT",
    ),
    "inside the clone": (
        "cd template && cookiecutter . --no-input && mv my_experiment ..",
        "git+file://localhost/HERE/template@COMMIT",
    ),
    "uncommitted": (
        "echo >> template/README.md && cookiecutter template --no-input",
        "file:///HERE/template",
    ),
    "no git": ("rm -rf template/.git && cookiecutter template --no-input", "file:///HERE/template"),
    "zip": (
        "python -m zipfile -c t.zip template && cookiecutter $PWD/t.zip --no-input",
        "file:///HERE/t.zip",
    ),
    "given": (
        f"cookiecutter template --no-input _library_url=git+{GITHUB}@main",
        f"git+{GITHUB}@main",
    ),
    "installed from git": (f"pip install git+{GITHUB} && {FROM_PACKAGE}", f"git+{GITHUB}@COMMIT"),
    "installed from a clone": (
        f"pip install ./template && {FROM_PACKAGE}",
        "git+file://localhost/HERE/template@COMMIT",
    ),
}


@pytest.fixture
def generate(template, tmp_path, monkeypatch):
    """Generates a project in one of the ways. Git reads each remote address from `template`."""
    remotes = [GITHUB, "https://me:made-up@example.invalid/template.git"]
    remotes += ["git@example.invalid:someone/template.git"]
    rules = "".join(f"\tinsteadOf = {remote}\n" for remote in remotes)
    Path("gitconfig").write_text(f'[url "file://{template}"]\n{rules}')
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("UV_NO_GITHUB_FAST_PATH", "1")  # or uv would ask GitHub itself
    commit = run(["git", "rev-parse", "HEAD"], cwd=template).stdout.strip()

    def generate(way, answers=""):
        command, pin = (WAYS | FURTHER_WAYS)[way]
        printed = shell(f"{command} {answers}", make_venv("tools")).stdout
        pin = pin.replace("/HERE", str(tmp_path)).replace("COMMIT", commit)
        pin = pin.replace("WHEEL", "".join(quote(file.name) for file in Path("dist").glob("*.whl")))
        assert dependencies() == [f"cookiecutter-devicesafe[train,images] @ {pin}"]
        assert ("from this machine" in printed) == ("file:" in pin)

    return generate


def dependencies():
    metadata = tomllib.loads(Path("my_experiment/pyproject.toml").read_text())["project"]
    assert "devicesafe" not in str(metadata["optional-dependencies"])
    return metadata["dependencies"]


@pytest.mark.parametrize(
    "way",
    [
        pytest.param(way, marks=[exhaustive] * (way not in ("gh", "clone", "token")))
        for way in WAYS | FURTHER_WAYS
        if way != "wheel"
    ],
)
def test_the_pin_is_all_that_differs(generate, way):
    generate(way)
    ours, direct = contents("my_experiment"), contents(render("direct"))
    differing = {name for name in ours | direct if ours.get(name) != direct.get(name)}
    assert differing - {".cruft.json"} == {"pyproject.toml"}


def assert_trains_on_the_pinned_library(env):
    script = "python -c 'import devicesafe; print(devicesafe.__file__)'"
    printed = shell(f"cd my_experiment && {script} && my_experiment {SHORT}", env).stdout
    assert printed.startswith(env["VIRTUAL_ENV"])
    assert summary("my_experiment/runs/default")["steps"] == 1


@exhaustive
def test_from_the_wheel(generate):
    generate("wheel", "task=segment")
    env = make_venv("env")
    shell("pip install ./my_experiment && rm -r my_experiment/src", env)
    assert_trains_on_the_pinned_library(env)
    manual = Path(shell("my_experiment --help", env).stdout.partition("The manual: ")[2].strip())
    assert manual.is_relative_to(env["VIRTUAL_ENV"])
    assert contents(manual.parent) == contents(REPO / "docs")
    assert list(Path("env").glob("lib/*/site-packages/devicesafe/py.typed"))

    case = REPO / "tests/devicesafe/cases/forum_gradient_filters.py"
    command = f"devicesafe check {case}:Broken --inputs {case}:inputs"
    assert ".cuda()" in shell(command, env, status=1).stdout
    shutil.copy(REPO / "tests/devicesafe/scripts/marked_tests.py", "test_marked.py")
    command = "python -m pytest --strict-markers test_marked.py -k fixture"
    assert "1 passed" in shell(command, env).stdout  # the wheel has registered its plugin

    shutil.rmtree("dist")
    refusal = shell(f"tools/bin/{FROM_PACKAGE} project_slug=later", env, status=1).stderr
    assert "_library_url=" in refusal
    assert not Path("later").exists()


def test_uv_installs_the_pin(generate):
    generate("gh")
    env = make_venv("env")
    shell(f"{UV} --no-deps -e my_experiment '{dependencies()[0]}'", env)  # it sees nothing borrowed
    assert_trains_on_the_pinned_library(env)


@exhaustive
@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize("way", WAYS)
def test_each_way_installs(generate, way, installer):
    """uv starts from nothing, which shows that the declared dependencies are enough."""
    generate(way)
    env = make_venv("env", borrow=installer == "pip")
    shell(f"{UV if installer == 'uv' else 'pip install'} -e my_experiment", env)
    assert_trains_on_the_pinned_library(env)
    shutil.rmtree("env")  # several GB with a CUDA build


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_workflows_are_valid():
    files = [folder / ".github/workflows/ci.yml" for folder in (REPO, project("denoise"))]
    assert run(["actionlint", *files]).stdout == ""
