"""Reads and writes checkpoints. Every strategy shares one format, safe for `weights_only`."""

import contextlib
import errno
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ....failures import Failure, InputError
from ...system.atomic import replacing
from ..strategies.first_rank import lacks_weights
from .frozen_weights import complete_weights

FORMAT_VERSION = 1


def write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    """Saves atomically, and refuses state that `weights_only=True` could not load again."""
    with replacing(path) as file:
        torch.save(checkpoint, file)
        file.seek(0)
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file):
            raise Failure(
                f"{path} would not load again, as the run's state holds {', '.join(unsafe)}. "
                "Keep only tensors and plain Python values in a state_dict."
            )


def read_checkpoint(path: str | Path, mapped: bool = False) -> dict[str, Any]:
    """Loads onto the CPU. A missing, damaged or too new file raises an InputError.

    A `mapped` file's tensors take no RAM until they are read.
    """
    path = Path(path).expanduser()
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load ignores the checksums
                raise zipfile.BadZipFile
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
        version = int(checkpoint.get("format_version"))
        if version <= FORMAT_VERSION and not {"config", "state_dict"} <= checkpoint.keys():
            raise KeyError
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise InputError(f"there is no checkpoint file at {path}.") from None
    except Exception as error:
        if cause := _outside_cause(error):
            raise InputError(f"cannot read {path}: {cause}. It was left as it is.") from None
        raise InputError(
            f"{path} is damaged, or is not a checkpoint of this project. It was left as it is: "
            "restore it from a copy, or move it away."
        ) from None
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has the newer format version {version}, and this code reads up to "
            f"{FORMAT_VERSION}. Update the code."
        )
    return checkpoint


def _outside_cause(error: Exception) -> str | None:
    """Explains a read error whose cause is not the file's contents, such as a permission."""
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
        return "there is not enough memory"
    if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # EINVAL: damaged
        return error.strerror
    return None


def load_weights(module: nn.Module, path: str | Path, prefix: str = "", remedy: str = "") -> None:
    """Loads the checkpoint's weights whose names start with `prefix`. All of them must fit."""
    with explaining_a_misfit(path, remedy):
        module.load_state_dict(_read_weights(module, path, prefix))


def load_fitting_weights(module: nn.Module, path: str | Path, prefix: str) -> list[str]:
    """Loads the weights whose name and shape fit. Returns warnings that list the others."""
    saved, own = _read_weights(module, path, prefix), module.state_dict()
    misfits = {
        name: f"{name} ({list(saved[name].shape)} -> {list(weight.shape)})"
        for name, weight in own.items()
        if name in saved and isinstance(weight, torch.Tensor) and not nn.parameter.is_lazy(weight)
        if saved[name].shape != weight.shape
    }
    if not (fitting := {name: saved[name] for name in saved.keys() & own.keys() - misfits.keys()}):
        raise InputError(f"no weight in {path} fits the model, by both name and shape.")
    module.load_state_dict(fitting, strict=False)
    others = {
        "of another shape, and left as initialised": list(misfits.values()),
        "not in the file, and left as initialised": [name for name in own if name not in saved],
        "not in the model": [name for name in saved if name not in own],
    }
    return [f"init_from: {how}: {', '.join(names)}." for how, names in others.items() if names]


@contextlib.contextmanager
def explaining_a_misfit(path: str | Path, remedy: str) -> Iterator[None]:
    """Turns an error of `load_state_dict` into one line that ends with `remedy`."""
    try:
        yield
    except RuntimeError as error:
        first, *details = str(error).splitlines()
        if "loading state_dict" not in first:
            raise
        message = f"the weights in {path} do not fit the model: {details[0].strip():.300} {remedy}"
        raise InputError(message.rstrip()) from None


def _read_weights(module: nn.Module, path: str | Path, prefix: str) -> dict[str, Any]:
    checkpoint = read_checkpoint(path, mapped=lacks_weights(module))
    complete_weights(checkpoint, module, path, prefix)
    saved = checkpoint["state_dict"]
    return {key.removeprefix(prefix): saved[key] for key in saved if key.startswith(prefix)}
