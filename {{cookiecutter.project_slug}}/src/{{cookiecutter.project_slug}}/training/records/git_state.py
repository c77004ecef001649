"""Saves the git commit of a run's code, and its uncommitted changes as a patch."""

import contextlib
import functools
import os
import subprocess
from pathlib import Path
from typing import Any

from .atomic import replacing

PACKAGE = Path(__file__).parents[2]


def save_git_state(folder: Path, number: int, sources: list[Path]) -> tuple[str | None, str | None]:
    """Returns the commit, and the name of the patch in `folder` if there are changes."""
    commit, diff = _git_state(sources)
    name = f"uncommitted-{number}.diff" if diff else None
    if name:
        with replacing(folder / name) as file:
            file.write(diff)
    return commit, name


def _git_state(sources: list[Path]) -> tuple[str | None, bytes]:
    """Returns the commit, and a patch of all uncommitted changes and untracked source files."""
    top = _git(PACKAGE, "rev-parse", "--show-toplevel") or _git(".", "rev-parse", "--show-toplevel")
    if not top:
        return None, b""
    root = Path(os.fsdecode(top.removesuffix(b"\n")))
    git = functools.partial(_git, root)
    commit = git("rev-parse", "--quiet", "--verify", "HEAD").decode().strip()
    as_patch = ["diff", "--no-color", "--no-ext-diff", "--src-prefix=a/", "--dst-prefix=b/"]
    diff = git(*as_patch, commit or "--cached")
    if inside := [path.resolve() for path in sources if path.resolve().is_relative_to(root)]:
        untracked = git("ls-files", "-z", "--others", "--exclude-standard", "--", *inside)
        for name in untracked.split(b"\0")[:-1]:
            diff += git(*as_patch, "--no-index", "--", os.devnull, name)
    return commit or None, diff


def _git(folder: Path | str, *arguments: Any) -> bytes:
    """Returns git's output, which is empty if there is no git or no repository."""
    command = ["git", "--no-optional-locks", "--literal-pathspecs", "-C", folder, *arguments]
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        return subprocess.run(command, capture_output=True, timeout=60).stdout
    return b""
