"""Environments and repositories outside the checkout."""

import os
import shutil
import site
import subprocess
import venv
from pathlib import Path

from rendering import REPO
from running import run

GIT_IDENTITY = {
    "GIT_AUTHOR_NAME": "test",
    "GIT_AUTHOR_EMAIL": "test@example.invalid",
    "GIT_COMMITTER_NAME": "test",
    "GIT_COMMITTER_EMAIL": "test@example.invalid",
}
# The commands that the docs call, and the module that each one runs.
COMMANDS = {
    "cookiecutter": "cookiecutter",
    "cruft": "cruft",
    "devicesafe": "devicesafe",
    "pip": "pip",
    "torchrun": "torch.distributed.run",
}


def make_venv(folder, borrow=True):
    """Creates a virtual environment, and returns the variables that activate it.

    With `borrow` it sees our packages and the library, which saves installing torch again.
    """
    folder = Path(folder).absolute()
    venv.create(folder, with_pip=False, symlinks=True)
    if borrow:
        (packages,) = folder.glob("lib/*/site-packages")
        (packages / "borrowed.pth").write_text("\n".join([f"{REPO}/src", *site.getsitepackages()]))
        for command, module in COMMANDS.items():
            script = folder / "bin" / command
            script.write_text(f'#!/bin/sh\nexec {folder}/bin/python -m {module} "$@"\n')
            script.chmod(0o755)
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return env | {"PATH": f"{folder}/bin:{env['PATH']}", "VIRTUAL_ENV": str(folder)}


def commit_all(folder):
    for arguments in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "change"]):
        run(["git", *arguments], cwd=folder, env=os.environ | GIT_IDENTITY)


def copy_repo(folder):
    """Copies the working tree into a new git repository."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=REPO, text=True).split("\0"):
        if (REPO / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPO / name, folder / name)
    commit_all(folder)
    return folder


def isolate_cookiecutter(folder, monkeypatch):
    """Keeps cookiecutter's clones and replay files out of the home folder."""
    (folder / "cookiecutter.yaml").write_text(
        f"cookiecutters_dir: {folder}/clones\nreplay_dir: {folder}/replay\n"
    )
    monkeypatch.setenv("COOKIECUTTER_CONFIG", str(folder / "cookiecutter.yaml"))
