"""`cruft update` brings the template's changes into a project, as the manual's page says."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from installing import GIT_IDENTITY, commit_all, make_venv
from pages import code, shell
from rendering import MANUAL, REPO, contents, render
from running import assert_same_weights, python, run, summary

FIRST_RELEASE = "11b7fe14ec4750723b359258f6a3545442e274c5"
FIRST_COMMIT, UPDATE, CONTINUE = code(MANUAL / "updating.md", "bash")
CONFIG = Path("configs/default.yaml")
UNET = Path("src/my_experiment/models/unet.py")
SCHEMA = Path("src/my_experiment/config/schema.py")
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


def test_a_later_change_arrives_and_edits_stay(template, monkeypatch):
    run(python("create", template, "--no-input", package="cruft"))
    monkeypatch.chdir("my_experiment")
    replace(CONFIG, "width: 16", "width: 4")
    commit_all(".")

    replace(next(template.rglob("denoise.yaml")), "every_n_steps: 100", "every_n_steps: 77")
    replace(next(template.rglob("first-run.md")), "# A first run", "# A first run of my_experiment")
    commit_all(template)

    run(python("update", "--skip-apply-ask", package="cruft"))
    assert "width: 4" in CONFIG.read_text()
    assert "every_n_steps: 77" in CONFIG.read_text()
    assert "# A first run of my_experiment" in Path("docs/first-run.md").read_text()


@pytest.fixture
def history(template):
    """The template's repository, with the working tree as a commit on top of the first release."""
    lookup = subprocess.run(["git", "cat-file", "-e", FIRST_RELEASE], cwd=REPO, capture_output=True)
    if lookup.returncode != 0:
        pytest.skip("this clone lacks the first release's commit: run `git fetch --unshallow`")
    git("fetch", "--update-shallow", str(REPO), "HEAD", cwd=template)
    git("reset", "--soft", FIRST_RELEASE, cwd=template)
    commit_all(template)
    return template


@pytest.fixture
def env(tmp_path):
    return make_venv(tmp_path / "env") | GIT_IDENTITY | {"PYTHONPATH": "src"}


def edit_the_model():
    replace(UNET, r"nn\.ReLU\(", "nn.ELU(")


def edit_as_an_owner():
    edit_the_model()
    replace(CONFIG, "width: 16", "width: 4")
    replace(CONFIG, "lr: 2e-3", "lr: 1e-3")
    replace(CONFIG, "max_steps: 300", "max_steps: 8")
    # The template has since rewritten this line too, so there is always a conflict to resolve.
    replace(SCHEMA, r"timeout: int = .*", "timeout: int = 60")


def train_one_run_and_half_of_another(env):
    shell(f"{CONTINUE.strip()} run_dir=runs/uninterrupted", env)
    Path("stop.py").write_text(STOP_AT_STEP_3)
    shell(f"{CONTINUE.strip()} trainer.callbacks.stop._target_=stop.Stop", env, status=143)
    Path("stop.py").unlink()


def assert_the_run_continues(env):
    assert "nn.ELU(" in UNET.read_text()
    assert "Continuing from step 3" in shell(CONTINUE, env).stdout
    assert summary("runs/default")["steps"] == 8
    # Each step moves a weight by up to 1e-3, and a lost optimizer state or edit about as much.
    assert_same_weights("runs/default", "runs/uninterrupted", within=1e-4)


def differences_from_a_new_project(tmp_path):
    """The files that an update has left different from those of a project generated now."""
    names = git("ls-files", "--cached", "--others", "--exclude-standard").splitlines()
    ours = {name: Path(name).read_bytes() for name in names if Path(name).is_file()}
    theirs = contents(render(tmp_path / "new"))
    return {name for name in ours | theirs if ours.get(name) != theirs.get(name)}


@pytest.mark.exhaustive
def test_from_the_first_release_made_with_cruft(history, env, tmp_path, monkeypatch):
    """Git merges, and marks conflicts in the files. The owner takes the template's side."""
    shell(f"cruft create {history} --checkout {FIRST_RELEASE} --no-input", env)
    monkeypatch.chdir("my_experiment")
    shell(FIRST_COMMIT, env)
    edit_as_an_owner()
    commit_all(".")
    train_one_run_and_half_of_another(env)

    status = shell(UPDATE, env).stdout
    conflicts = {Path(name) for name in re.findall(r"^(?:UU|AA) (.*)", status, re.M)}
    assert {SCHEMA} <= conflicts <= {SCHEMA, UNET}
    assert not list(Path().rglob("*.rej"))
    git("checkout", "--theirs", *conflicts)
    if UNET in conflicts:
        edit_the_model()

    assert differences_from_a_new_project(tmp_path) == {".cruft.json", str(CONFIG), str(UNET)}
    assert_the_run_continues(env)


@pytest.mark.exhaustive
def test_from_the_first_release_made_with_cookiecutter(history, env, tmp_path, monkeypatch):
    """Edited before its first commit, so git cannot merge and leaves .rej files."""
    shell(f"cookiecutter git+file://{history} --checkout {FIRST_RELEASE} --no-input", env)
    monkeypatch.chdir("my_experiment")
    edit_as_an_owner()
    shell(f"cruft link {history} --checkout {FIRST_RELEASE} --no-input", env)
    shell(FIRST_COMMIT, env)
    train_one_run_and_half_of_another(env)

    shell(UPDATE, env)
    rejected = {file.with_suffix("") for file in Path().rglob("*.rej")}
    assert {SCHEMA} <= rejected <= {SCHEMA, UNET, CONFIG}
    # The owner keeps the models and the config, and takes the rest from a new project.
    git("checkout", "HEAD", "--", UNET.parent, CONFIG)
    shutil.copy(render(tmp_path / "fresh") / SCHEMA, SCHEMA)
    for file in rejected:
        Path(f"{file}.rej").unlink()

    assert_the_run_continues(env)
