"""Reads what a run folder holds, without importing torch and without reading any weights."""

import contextlib
import json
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
    for name in ("last", "best"):
        # `train` says what is wrong with a damaged checkpoint, once it needs the file.
        with contextlib.suppress(Exception):
            state = _read_without_tensors(folder / f"checkpoints/{name}.ckpt")
            if "format_version" in state and isinstance(state["config"], dict):
                return state
    with contextlib.suppress(OSError, yaml.YAMLError):
        if (text := (folder / "config.yaml").read_bytes()).startswith(HEADER):
            config = yaml.load(text, FASTEST_LOADER)
            return {"config": config} if isinstance(config, dict) else None
    return None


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
