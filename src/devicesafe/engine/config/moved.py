"""Migrates a `_target_` that names something which has moved since it was stored."""

import importlib.util
from pathlib import Path
from typing import Any

# From the name below a project's package, in 146d377 or earlier.
MOVED = {
    "data.crops.Crop": "devicesafe.images.Crop",
    "data.folders.find_images": "devicesafe.images.find_images",
    "data.folders.find_pictures": "devicesafe.images.find_images",
    "data.pictures.load_pixels": "devicesafe.images.load_pixels",
    "data.pictures.read_picture": "devicesafe.images.read_picture",
    "data.splits.split_images": "devicesafe.images.split_images",
    "models.layers.PreviousDifference": ".models.previous_difference.PreviousDifference",
}


def migrate_target(key: str, value: Any) -> Any:
    """Returns a config's value as it is spelt today. An owner who has kept the file keeps it."""
    if not key.endswith("._target_") or not isinstance(value, str):
        return value
    package, _, name = value.partition(".")
    spec = importlib.util.find_spec(package) if name in MOVED and package else None
    if not spec or not spec.origin:
        return value
    folder = Path(spec.origin).parent
    if MOVED[name].startswith("."):  # within the project
        return package + MOVED[name] if _has_module(folder, MOVED[name]) else value
    return value if _has_module(folder, name) else MOVED[name]


def _has_module(folder: Path, name: str) -> bool:
    return folder.joinpath(*name.split(".")[:-1]).with_suffix(".py").exists()
