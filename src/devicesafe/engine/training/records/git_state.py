"""Saves the git commit of a run's code, and its uncommitted changes as a patch."""

import contextlib
import functools
import os
import re
import subprocess
from pathlib import Path
from typing import Any

from ....failures import credentials
from ...system.atomic import replacing

# Files that hold credentials, by their names: dotenv files, logins and keys.
SECRET_FILES = re.compile(
    r"\.env.*|.*\.(env|pem|key)|\.(netrc|pypirc)|(secrets?|credentials)\.(?!py).*"
)


def save_git_state(
    folder: Path, number: int, package: Path, sources: list[Path]
) -> tuple[str | None, str | None]:
    """Returns the commit, and the name of the patch in `folder` if there are changes."""
    commit, diff = _git_state(package, sources)
    name = f"uncommitted-{number}.diff" if diff else None
    if name:
        with replacing(folder / name) as file:
            os.chmod(file.name, 0o600)
            file.write(diff)
    return commit, name


def _git_state(package: Path, sources: list[Path]) -> tuple[str | None, bytes]:
    """Returns the commit, and a patch of all uncommitted changes and untracked source files."""
    top = run_git(package, "rev-parse", "--show-toplevel") or run_git(
        ".", "rev-parse", "--show-toplevel"
    )
    if not top:
        return None, b""
    root = Path(os.fsdecode(top.removesuffix(b"\n")))
    git = functools.partial(run_git, root)
    commit = git("rev-parse", "--quiet", "--verify", "HEAD").decode().strip()
    base = commit or "--cached"
    changed = git("diff", "--name-only", "--no-renames", "-z", base, "--").split(b"\0")[:-1]
    inside = [f":(literal){p.resolve()}" for p in sources if p.resolve().is_relative_to(root)]
    others = (
        git("ls-files", "-z", "--others", "--exclude-standard", "--", *inside) if inside else b""
    )
    untracked = others.split(b"\0")[:-1]
    private = [name for name in changed + untracked if _is_private(root, os.fsdecode(name))]

    as_patch = ["diff", "--no-color", "--no-ext-diff", "--no-textconv"]
    as_patch += ["--src-prefix=a/", "--dst-prefix=b/"]
    diff = git(*as_patch, base, "--", ".", *(b":(exclude,literal)" + name for name in private))
    for name in untracked:
        diff += b"" if name in private else git(*as_patch, "--no-index", "--", os.devnull, name)
    kept = []
    for part in re.split(rb"(?m)^(?=diff --git )", diff):
        if any(os.fsencode(text) in part for text in credentials()):
            private.append(part.partition(b"\n")[0].rpartition(b" b/")[2])
        else:
            kept.append(part)
    # `git apply` skips any text before the first file.
    return commit or None, b"".join([b"Private, and not copied: %s\n" % n for n in private] + kept)


def _is_private(root: Path, name: str) -> bool:
    """Whether a file is meant for secrets, or its owner has closed it or its folder to others."""
    if SECRET_FILES.fullmatch(Path(name).name.lower()):
        return True
    os.umask(umask := os.umask(0o077))
    if umask & 0o044 == 0o044:  # every new file is closed, so that says nothing about this one
        return False
    paths = [root / part for part in (Path(name), *Path(name).parents[:-1])]
    return any(path.exists() and not path.stat().st_mode & 0o044 for path in paths)


def run_git(folder: Path | str, *arguments: Any) -> bytes:
    """Returns git's output, which is empty if there is no git or no repository."""
    command = ["git", "--no-optional-locks", "-C", folder, *arguments]
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        return subprocess.run(command, capture_output=True, timeout=60).stdout
    return b""
