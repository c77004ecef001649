"""Records the command, packages, git commit and source hashes of each start, in provenance.json."""

import hashlib
import json
import os
import platform
import site
import sys
import sysconfig
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ...config import Config
from ...errors import warn
from .atomic import replacing
from .command_line import command_line
from .git_state import save_git_state
from .stored import read_json

PACKAGE = Path(__file__).parents[2]
LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def record_start(folder: Path, config: Config, step: int) -> None:
    """Appends this start to provenance.json, and saves uncommitted changes as a patch."""
    starts, sources = read_starts(folder), _source_files()
    commit, diff_name = save_git_state(folder, len(starts) + 1, list(sources.values()))
    start = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "step": step,
        "command": command_line(config),
        "directory": os.getcwd(),
        "job": _job(),
        "git_commit": commit,
        "git_diff": diff_name,
        "python": platform.python_version(),
        "packages": _packages(),
        "source": {name: _hash(path) for name, path in sorted(sources.items())},
    }
    with replacing(folder / "provenance.json") as file:
        file.write(json.dumps([*starts, start], indent=2).encode() + b"\n")


def read_starts(folder: Path) -> list[dict[str, Any]]:
    starts = read_json(folder / "provenance.json")
    return starts if isinstance(starts, list) else []


def changed_source(folder: Path, step: int, seen: dict[str, Any] | None = None) -> list[str]:
    """Lists the source files that have changed since they ran any of the first `step` steps.

    `seen` caches the files' hashes. Pass the same dict when asking about many runs.
    """
    seen, changed = {} if seen is None else seen, set()
    for start in reversed(read_starts(folder)):
        if start["step"] >= step:
            continue  # none of its steps were kept
        step = start["step"]
        for name, digest in start["source"].items():
            if name not in seen:
                places = (Path(root, name) for root in [str(PACKAGE.parent), *sys.path])
                seen[name] = next(((p, _hash(p)) for p in places if p.is_file()), None)
            if seen[name] and seen[name][1] != digest:
                changed.add(seen[name][0].absolute())
    here = Path.cwd()
    return sorted(str(p.relative_to(here) if p.is_relative_to(here) else p) for p in changed)


def warn_of_changed_source(folder: Path, step: int, remedy: str) -> None:
    if files := changed_source(folder, step):
        warn(f"the source has changed since the run in {folder}: {', '.join(files)}. {remedy}")


def is_restart(folder: Path) -> bool:
    """Whether SLURM or torchrun is repeating the very command that last started this run."""
    job, starts = _job(), read_starts(folder)
    counters = {"slurm": "SLURM_RESTART_COUNT", "torchrun": "TORCHELASTIC_RESTART_COUNT"}
    return bool(starts) and any(
        os.environ.get(counters[launcher], "0") != "0" and starts[-1]["job"].get(launcher) == name
        for launcher, name in job.items()
    )


def _job() -> dict[str, str]:
    """Identifies the SLURM job and the torchrun launch that this process belongs to, if any."""
    job = {}
    if "SLURM_JOB_ID" in os.environ:
        job["slurm"] = os.environ["SLURM_JOB_ID"]
    if "TORCHELASTIC_RUN_ID" in os.environ:  # which is "none", unless the user has set one
        job["torchrun"] = f"{os.environ['TORCHELASTIC_RUN_ID']}/{os.getppid()}"
    return job


def _source_files() -> dict[str, Path]:
    """Maps the user's imported Python files, by their path below `sys.path`, to full paths."""
    files = {}
    for module in list(sys.modules.values()):
        attributes = getattr(module, "__dict__", {})  # getattr would make a lazy module import
        file = attributes.get("__file__")
        if not (isinstance(file, str) and file.endswith(".py")):
            continue
        installed = file.startswith(LIBRARIES) or "site-packages" in file
        if (installed and not file.startswith(f"{PACKAGE}{os.sep}")) or not os.path.isfile(file):
            continue
        package = (attributes.get("__package__") or "").split(".")
        if "devicesafe" not in package[1:]:
            files[Path(*package, Path(file).name).as_posix()] = Path(file).absolute()
    return files


def _hash(path: Path) -> str:
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:16]


def _packages() -> dict[str, str]:
    """Reads installed versions from the metadata folders' names. Parsing them takes a second."""
    versions: dict[str, str] = {}
    for root in sys.path:
        for path in Path(root).glob("*-*.*-info"):
            name, version, *_ = path.stem.split("-")
            versions.setdefault(name.lower(), version)
    return dict(sorted(versions.items()))
