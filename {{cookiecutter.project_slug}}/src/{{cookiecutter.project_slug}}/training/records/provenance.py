"""Records the command, packages, git commit and source hashes of each start, in provenance.json."""

import hashlib
import json
import os
import platform
import sys
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ...config import Config
from ...errors import warn
from .atomic import replacing
from .command_line import command_line
from .git_state import save_git_state
from .inputs import targets
from .source import LIBRARIES, PACKAGE, Source
from .stored import read_json, read_state

# Earlier releases hashed whole files. An update changes these, but not the results of such a run:
# from the hash of each as it is shipped, to its hash in the last release.
UPDATED = {
    "5b1be14df7ef9750": "50b706287a2020b4",  # data/__init__.py
    "2c54420c2b75648f": "2c143fce06dc05b5",  # data/denoise.py
    "42fe58919e433757": "061ca65bb6f86220",  # data/frames.py
    "23d6581adf1398a3": "a25f520d189acf29",  # data/segment.py
    "3081d04560274f55": "28ecdc286c610619",  # losses/segmentation.py
    "ba89f764370129a9": "9be244ee33fa468e",  # losses/weighted_sum.py
    "c86697b419d41d83": "e93a956abbc38e09",  # models/unet.py
    "7d9078f96d74de66": "1f0dbfc47bce6291",  # objective.py
}


def record_start(folder: Path, config: Config, step: int, code: dict[str, Any]) -> None:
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
            for module in modules:
                if hashes[module.file] not in (today := _hash(module.path), UPDATED.get(today)):
                    edited.add(module.file)
        elif (old := record["code"].get(name)) and (new := source.hashes(name)):
            edited |= {file for file in old | new if old.get(file) != new.get(file)}
    return sorted(edited)


def warn_of_changed_source(folder: Path, step: int, remedy: str) -> None:
    names = targets(state["config"]) if (state := read_state(folder)) else []
    if files := edited_files(code_at(folder, step), names, Source()):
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
