"""Updates reach a project as the manual and the changelog say."""

import ast
import importlib.util
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from installing import GIT_IDENTITY, commit_all, make_venv
from pages import code, moved_names, shell
from rendering import MANUAL, REPO, contents, render
from running import assert_same_weights, run, summary

exhaustive = pytest.mark.exhaustive
FIRST, SECOND = "11b7fe1", "146d377"
FIRST_COMMIT, UPDATE = code(MANUAL / "updating.md", "bash")
UPGRADE, INSTALL_AND_CONTINUE = code(REPO / "CHANGELOG.md", "bash")
TRAIN = "python -m my_experiment train"
PACKAGE, CONFIG = Path("src/my_experiment"), Path("configs/default.yaml")
UNET, DATASET = PACKAGE / "models/unet.py", PACKAGE / "data/darkened.py"
DARKENED = """\
import torch

from .crops import Crop
from .folders import find_pictures
from .pictures import read_picture


class Darkened(torch.utils.data.Dataset):
    def __init__(self, root, augment):
        self.files, self.crop = find_pictures(root), Crop(16, augment)

    def __len__(self):
        return 5 * len(self.files)

    def __getitem__(self, index):
        (image,) = self.crop(read_picture(self.files[index // 5]))
        return image * torch.rand(()), image
"""
OWN_DATA = """\
data:
  train: {_target_: my_experiment.data.darkened.Darkened, root: samples/train, augment: true}
  val: {_target_: my_experiment.data.darkened.Darkened, root: samples/val, augment: false}

model:"""
STOP_AT_STEP_3 = """
import signal
from lightning.pytorch import Callback

class Stop(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 2:
            signal.raise_signal(signal.SIGTERM)
"""


def git(*arguments, **options):
    return run(["git", *arguments], **options).stdout


def replace(file, pattern, replacement):
    text, count = re.subn(pattern, replacement, file.read_text())
    assert count, f"{file} has no {pattern}"
    file.write_text(text)


@pytest.fixture
def env(tmp_path):
    return make_venv(tmp_path / "env") | GIT_IDENTITY


@exhaustive
def test_a_fix_in_the_library_is_one_changed_line(template, env, monkeypatch):
    shell(f"cruft create {template} --no-input", env)
    monkeypatch.chdir("my_experiment")
    shell(f'{FIRST_COMMIT}pip install -e ".[dev]"', env)
    replace(template / "src/devicesafe/engine/cli.py", "compare runs", "compare all runs")
    commit_all(template)

    shell(UPDATE, env)
    assert git("diff", "HEAD", "--numstat", ":!.cruft.json") == "1\t1\tpyproject.toml\n"
    assert "compare all runs" in shell("my_experiment --help", env).stdout
    commit = git("rev-parse", "--short=7", "HEAD", cwd=template).strip()
    assert f"+g{commit}" in shell("devicesafe --version", env).stdout


def test_a_change_to_the_example_arrives_and_edits_stay(template, env, monkeypatch):
    shell(f"cruft create {template} --no-input", env)
    monkeypatch.chdir("my_experiment")
    replace(CONFIG, "width: 16", "width: 4")
    commit_all(".")
    replace(next(template.rglob("denoise.yaml")), "every_n_steps: 100", "every_n_steps: 77")
    commit_all(template)

    shell(UPDATE.splitlines()[0], env)
    assert "width: 4" in CONFIG.read_text()
    assert "every_n_steps: 77" in CONFIG.read_text()


@pytest.fixture
def history(template):
    """The template's repository, with the working tree as a commit on top of the last release."""
    if subprocess.run(["git", "cat-file", "-e", FIRST], cwd=REPO, capture_output=True).returncode:
        pytest.skip("this clone lacks the first release's commit: run `git fetch --unshallow`")
    git("fetch", "--update-shallow", str(REPO), "HEAD", cwd=template)
    git("reset", "--soft", SECOND, cwd=template)
    commit_all(template)
    return template


def edit_as_an_owner():
    replace(UNET, r"nn\.ReLU\(", "nn.ELU(")
    DATASET.write_text(DARKENED)
    replace(CONFIG, r"(?ms)^data:.*?^model:", OWN_DATA)
    replace(CONFIG, "width: 16", "width: 4")
    replace(CONFIG, "max_steps: 300", "max_steps: 8")


def train_one_run_and_half_of_another(env):
    env = env | {"PYTHONPATH": "src"}
    shell(f"{TRAIN} run_dir=runs/uninterrupted", env)
    Path("stop.py").write_text(STOP_AT_STEP_3)
    shell(f"{TRAIN} trainer.callbacks.stop._target_=stop.Stop", env, status=143)
    Path("stop.py").unlink()


def change_imports(file):
    """Rewrites a file's relative imports by the changelog's table."""
    text, table = file.read_text(), moved_names()
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom) and node.level:
            relative = "." * node.level + node.module
            module = importlib.util.resolve_name(relative, ".".join(file.parts[1:-1]))
            for alias in node.names:
                if moved := table.get(f"{module}.{alias.name}"):
                    new_module, _, name = moved.rpartition(".")
                    text = text.replace(f"from {relative} import", f"from {new_module} import")
                    text = text.replace(alias.name, name)
    file.write_text(text)


def differences_from_a_new_project(tmp_path):
    names = git("ls-files", "--cached", "--others", "--exclude-standard").splitlines()
    ours = {name: Path(name).read_bytes() for name in names if Path(name).is_file()}
    theirs = contents(render(tmp_path / "new"))
    return {Path(name) for name in ours | theirs if ours.get(name) != theirs.get(name)}


@pytest.mark.parametrize(
    ("release", "tool"),
    [
        (SECOND, "cruft"),
        pytest.param(FIRST, "cookiecutter", marks=exhaustive),
        pytest.param(FIRST, "cruft", marks=exhaustive),
        pytest.param(SECOND, "cookiecutter", marks=exhaustive),
    ],
)
def test_a_released_project_moves_to_the_library(
    history, env, tmp_path, monkeypatch, release, tool
):
    source = f"cruft create {history}" if tool == "cruft" else f"cookiecutter git+file://{history}"
    shell(f"{source} --checkout {release} --no-input", env)
    monkeypatch.chdir("my_experiment")
    if tool == "cruft":
        shell(FIRST_COMMIT, env)
    else:  # it is edited before its first commit, so git cannot merge, and leaves .rej files
        shell(f"cruft link {history} --checkout {release} --no-input", env)
    edit_as_an_owner()
    train_one_run_and_half_of_another(env)
    commit_all(".")

    shell(UPGRADE.replace("YOUR_FILES", f"{UNET} {CONFIG}"), env)
    for file in (UNET, DATASET):
        change_imports(file)
    own = {UNET, DATASET, CONFIG, Path(".cruft.json"), Path("pyproject.toml")}
    assert differences_from_a_new_project(tmp_path) == own

    printed = shell(INSTALL_AND_CONTINUE, env)
    assert "Continuing from step 3" in printed.stdout
    assert not re.search("^warning: ", printed.stderr, re.M)  # such as that the source has changed
    assert summary("runs/default")["steps"] == 8
    assert_same_weights("runs/default", "runs/uninterrupted", within=1e-6)

    if release == SECOND:  # the first stored no hashes of its source
        assert "source changed" not in shell("python -m my_experiment runs", env).stdout
        replace(DATASET, r"torch\.rand\(\(\)\)", "0.5")
        assert shell("python -m my_experiment runs", env).stdout.count("source changed") == 2
    shutil.rmtree(tmp_path / "env")
