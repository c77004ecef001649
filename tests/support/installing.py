"""Environments and repositories outside the checkout."""

import os
import shutil
import site
import subprocess
import venv
from pathlib import Path

from rendering import REPO
from running import run

GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]


def make_venv(folder, borrow=True):
    """Returns its variables. It borrows our packages, to save installing torch again."""
    folder = Path(folder).absolute()
    venv.create(folder, with_pip=False, symlinks=True)
    if borrow:
        (packages,) = folder.glob("lib/*/site-packages")
        (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return env | {"PATH": f"{folder}/bin:{env['PATH']}", "VIRTUAL_ENV": str(folder)}


def commit_all(folder):
    for arguments in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "change"]):
        run([*GIT, *arguments], cwd=folder)


def copy_repo(folder):
    """The working tree as a repository of its own."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=REPO, text=True).split("\0"):
        if (REPO / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPO / name, folder / name)
    commit_all(folder)
    return folder


def isolate_cookiecutter(folder, monkeypatch):
    """`gh:` leads to `folder`, and nothing is written to the home folder."""
    (folder / "cookiecutter.yaml").write_text(
        f"cookiecutters_dir: {folder}/clones\nreplay_dir: {folder}/replay\n"
        f"abbreviations:\n  gh: git+file://{folder}/{{0}}\n"
    )
    monkeypatch.setenv("COOKIECUTTER_CONFIG", str(folder / "cookiecutter.yaml"))
