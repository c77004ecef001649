"""Records the command, packages, git commit and source hashes of each start, in provenance.json."""

import json
import os
import platform
import sys
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ....failures import warn
from ...config import Config
from ...package import Package
from ...system.atomic import replacing
from .command_line import command_line
from .earlier_source import hash_file, is_unedited
from .git_state import save_git_state
from .inputs import targets
from .source import Source, is_the_owners
from .stored import read_json, read_state


def record_start(folder: Path, config: Config, step: int, code: dict[str, Any]) -> None:
    """Appends this start to provenance.json, and saves uncommitted changes as a patch."""
    starts, sources = read_starts(folder), _source_files(config.package)
    commit, diff_name = save_git_state(
        folder, len(starts) + 1, config.package.folder, list(sources.values())
    )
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
        "source": {name: hash_file(path.read_bytes()) for name, path in sorted(sources.items())},
        "code": code,
    }
    with replacing(folder / "provenance.json") as file:
        file.write(json.dumps([*starts, start], indent=2).encode() + b"\n")


def read_starts(folder: Path) -> list[dict[str, Any]]:
    starts = read_json(folder / "provenance.json")
    return starts if isinstance(starts, list) else []


def code_at(folder: Path, step: int) -> dict[str, Any]:
    """The record of the start that took the given step."""
    return next((start for start in reversed(read_starts(folder)) if start["step"] < step), {})


def edited_files(record: dict[str, Any], names: Iterable[str], source: Source) -> list[str]:
    """Lists the files in which the named targets' code differs from a start's or a checkpoint's."""
    edited: set[str] = set()
    for name in names:
        if "code" not in record:
            hashes = record.get("source", {})
            modules = [each for each in source.used_by(name) if each.file in hashes]
            edited |= {each.file for each in modules if not is_unedited(each, hashes[each.file])}
        elif (old := record["code"].get(name)) and (new := source.hashes(name)):
            edited |= {file for file in old | new if old.get(file) != new.get(file)}
    return sorted(edited)


def warn_of_changed_source(package: Package, folder: Path, step: int, remedy: str) -> None:
    names = targets(state["config"], package) if (state := read_state(folder)) else []
    if files := edited_files(code_at(folder, step), names, Source(package)):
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


def _source_files(package: Package) -> dict[str, Path]:
    """Maps the user's imported Python files, by their path below `sys.path`, to full paths."""
    files = {}
    for module in list(sys.modules.values()):
        attributes = getattr(module, "__dict__", {})  # getattr would make a lazy module import
        file = attributes.get("__file__")
        if not (isinstance(file, str) and file.endswith(".py")):
            continue
        if is_the_owners(path := Path(file).absolute(), package) and path.is_file():
            folders = (attributes.get("__package__") or "").split(".")
            files[Path(*folders, path.name).as_posix()] = path
    return files


def _packages() -> dict[str, str]:
    """Reads installed versions from the metadata folders' names. Parsing them takes a second."""
    versions: dict[str, str] = {}
    for root in sys.path:
        for path in Path(root).glob("*-*.*-info"):
            name, version, *_ = path.stem.split("-")
            versions.setdefault(name.lower(), version)
    return dict(sorted(versions.items()))
