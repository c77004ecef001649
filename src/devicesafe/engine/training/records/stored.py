"""Reads what a run folder holds, without importing torch and without reading any weights."""

import contextlib
import csv
import json
import math
import pickle
import struct
from collections import OrderedDict
from pathlib import Path
from typing import Any

import yaml

from ...config.limits import FASTEST_LOADER
from ...config.saved import HEADER


def read_state(folder: Path) -> dict[str, Any] | None:
    """Returns the newest checkpoint without its tensors.

    If none is readable, the result holds only the run's `config`. It is None for any other folder.
    """
    if state := read_checkpoint_state(folder, "last") or read_checkpoint_state(folder, "best"):
        return state
    with contextlib.suppress(OSError, yaml.YAMLError):
        if is_run_folder(folder):
            config = yaml.load((folder / "config.yaml").read_bytes(), FASTEST_LOADER)
            return {"config": config} if isinstance(config, dict) else None
    return None


def read_checkpoint_state(folder: Path, name: str) -> dict[str, Any] | None:
    # `train` says what is wrong with a damaged checkpoint, once it needs the file.
    with contextlib.suppress(Exception):
        state = _read_without_tensors(folder / f"checkpoints/{name}.ckpt")
        if "format_version" in state and isinstance(state["config"], dict):
            return state
    return None


def is_run_folder(folder: Path) -> bool:
    with contextlib.suppress(OSError), (folder / "config.yaml").open("rb") as file:
        return file.read(len(HEADER)) == HEADER
    return False


def best_validation(folder: Path, best: dict[str, Any]) -> dict[str, Any]:
    """The `step` and the `val` scores of best.ckpt. Earlier releases only logged the scores."""
    step = best["global_step"]
    return best.get("best_validation") or {"step": step, "val": logged_scores(folder, step)}


def logged_scores(folder: Path, step: int) -> dict[str, Any]:
    """Reads from metrics.csv the scores of the last validation up to `step`."""
    scores = {}
    with (
        contextlib.suppress(OSError, ValueError, KeyError, csv.Error),
        (folder / "metrics.csv").open(newline="", encoding="utf-8-sig") as file,
    ):
        for row in csv.DictReader(file):
            if row.get("val/loss") and float(row["step"]) <= step:
                names = [name for name in row if str(name).startswith("val/") and row[name]]
                scores = {name.removeprefix("val/"): float(row[name]) for name in names}
    return {name: value if math.isfinite(value) else None for name, value in scores.items()}


def read_json(path: Path) -> Any:
    """Parses a JSON file. Returns None if it is missing or damaged."""
    with contextlib.suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    return None


def has_results(folder: Path) -> bool:
    """Whether a run has saved anything here. If not, the next run may take the folder."""
    names = ("checkpoints/last.ckpt", "checkpoints/best.ckpt", "summary.json")
    return any((folder / name).exists() for name in names)


def _read_without_tensors(checkpoint: Path) -> Any:
    """Unpickles a checkpoint directly from the first, uncompressed member of its zip file.

    `zipfile` would first read an entry for every tensor, which takes longer than all the rest.
    """
    with checkpoint.open("rb") as file:
        name_length, padding = struct.unpack("<26xHH", file.read(30))
        if not file.read(name_length + padding)[:name_length].endswith(b"/data.pkl"):
            raise ValueError("no file of torch.save")
        return _WithoutTensors(file).load()


class _WithoutTensors(pickle.Unpickler):
    """Reads tensors as None. It never imports or calls what the file names, so it is safe."""

    def find_class(self, module: str, name: str) -> Any:
        return OrderedDict if name == "OrderedDict" else lambda *arguments: None

    def persistent_load(self, storage: Any) -> None:
        return None
