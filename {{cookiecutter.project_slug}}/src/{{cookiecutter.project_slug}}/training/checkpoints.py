"""The checkpoint file: one format for every strategy, which loads with `weights_only=True`."""

import errno
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..errors import Failure, InputError
from .records.atomic import replacing

FORMAT_VERSION = 1


def write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    with replacing(path) as file:
        torch.save(checkpoint, file)
        file.seek(0)
        # Better now than when the run needs to resume.
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file):
            raise Failure(
                f"{path} would not load again, as the run's state holds {', '.join(unsafe)}. "
                "Keep only tensors and plain Python values in a state_dict."
            )


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    path = Path(path).expanduser()
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load ignores the checksums
                raise zipfile.BadZipFile
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        version = int(checkpoint.get("format_version"))
        if version <= FORMAT_VERSION and not {"config", "state_dict"} <= checkpoint.keys():
            raise KeyError
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise InputError(f"there is no checkpoint file at {path}.") from None
    except Exception as error:
        if obstacle := _obstacle(error):
            raise InputError(f"cannot read {path}: {obstacle}. It was left as it is.") from None
        raise InputError(
            f"{path} is damaged, or is no checkpoint of this project. It was left as it is: "
            "restore it from a copy, or move it away."
        ) from None
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has the newer format version {version}, and this code reads up to "
            f"{FORMAT_VERSION}. Update the code."
        )
    return checkpoint


def _obstacle(error: Exception) -> str | None:
    """Why a file could not be read, if the cause does not lie in its contents."""
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
        return "there is not enough memory"
    if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # a bad offset
        return error.strerror
    return None


def load_weights(module: nn.Module, path: str | Path, prefix: str = "") -> None:
    saved = read_checkpoint(path)["state_dict"]
    weights = {key.removeprefix(prefix): saved[key] for key in saved if key.startswith(prefix)}
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        reason = str(error).splitlines()[1].strip()
        raise InputError(f"the weights in {path} do not fit the model: {reason:.300}") from None
