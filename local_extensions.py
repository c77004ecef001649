"""A Jinja filter for the URL of the library that came with this template.

The library is on no package index, where its name could be a stranger's. So a project depends on
the place that its template came from, at that commit. A hook cannot find that, but this file can.
"""

import json
import re
import subprocess
from importlib.metadata import distributions
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from cookiecutter.config import BUILTIN_ABBREVIATIONS
from cookiecutter.repository import expand_abbreviations, is_repo_url, is_zip_file
from cookiecutter.utils import simple_filter

HERE = Path(__file__).resolve().parent


@simple_filter
def library_url(answers: dict[str, Any]) -> str:
    """Empty if there is no such place. The hook then refuses to generate a project."""
    return answers["_library_url"] or without_credentials(_origin(answers))


def _origin(answers: dict[str, Any]) -> str:
    template = expand_abbreviations(answers.get("_template", ""), BUILTIN_ABBREVIATIONS)
    if not (HERE / "pyproject.toml").exists():
        return _origin_of_installed_package()
    if is_zip_file(template):  # unpacked into a temporary folder. A relative path is lost by now
        if is_repo_url(template):
            return template
        return Path(template).as_uri() if Path(template).is_absolute() else ""
    commit = _git(HERE, "rev-parse", "--verify", "HEAD") if (HERE / ".git").exists() else ""
    if commit and ("_commit" in answers or is_repo_url(template)):  # cloned for us, as cruft does
        # Not `git remote get-url`, which applies `insteadOf`, and that can hold a token.
        return git_url(_git(HERE, "config", "remote.origin.url"), commit)
    return git_url(str(HERE), commit) if commit and not _has_changes() else HERE.as_uri()


def _origin_of_installed_package() -> str:
    """Reads where pip or uv got it from. They record nothing for a package from an index."""
    (installed,) = distributions(name="cookiecutter-devicesafe", path=[str(HERE.parents[1])])
    source = json.loads(installed.read_text("direct_url.json") or '{"url": ""}')
    url = source["url"]
    path = Path(url2pathname(urlsplit(url).path)) if url.startswith("file:") else None
    if path and not path.exists():
        return ""
    if "vcs_info" in source:
        return git_url(url, source["vcs_info"]["commit_id"])
    # A clone may have moved on since. Without uncommitted changes, the version ends in the commit.
    if path and path.is_dir() and (short := re.search(r"\+g([0-9a-f]+)$", installed.version)):
        commit = _git(path, "rev-parse", "--verify", short[1])
        return git_url(url, commit) if commit else ""
    return url


def git_url(remote: str, commit: str) -> str:
    """Spells a git remote, which may be a folder or `user@host:path`, as pip and uv want it."""
    if Path(remote).is_absolute():
        remote = Path(remote).resolve().as_uri()
    elif "://" not in remote:
        host, _, path = remote.partition(":")
        remote = f"ssh://{host}/{path.lstrip('/')}"
    remote = remote.replace("file:///", "file://localhost/")  # pip 23 needs a host
    return f"git+{remote.rstrip('/').replace(' ', '%20')}@{commit}"


def without_credentials(url: str) -> str:
    """The user name of an ssh address stays. Over HTTP, that is often a token too."""
    parts = urlsplit(url)
    user = f"{parts.username}@" if parts.username and "ssh" in parts.scheme else ""
    return url.replace(parts.netloc, user + parts.netloc.rpartition("@")[2], 1)


def _has_changes() -> bool:
    """An untracked file counts only in the library, since the new project may lie in the clone."""
    tracked = _git(HERE, "status", "--porcelain", "--untracked-files=no")
    return bool(tracked or _git(HERE, "status", "--porcelain", "src"))


def _git(folder: Path, *arguments: str) -> str:
    """Returns git's output, which is empty if it fails."""
    try:
        done = subprocess.run(
            ["git", *arguments], cwd=folder, capture_output=True, encoding="utf-8"
        )
    except FileNotFoundError:
        return ""
    return "" if done.returncode else done.stdout.strip()
