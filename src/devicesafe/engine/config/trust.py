"""Decides which blocks of a checkpoint's config may be built without `--trust`.

A block calls a function with arguments, so a downloaded checkpoint could run any command.
"""

import contextlib
import functools
import hashlib
import importlib.util
import inspect
import json
import os
import re
import site
import subprocess
import sys
import sysconfig
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...failures import InputError
from ..package import Package
from .loading import make_config, read_config_files
from .moved import MOVED
from .nested import is_block, walk
from .saved import as_written, to_stored
from .schema import Config
from .targets import Refused

LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
# Modules that write files, start processes or build further blocks: the library, and the copy of it
# in a project that has not been updated.
ENGINE = re.compile(r"(commands|config|training|devicesafe|data/decoding)/.*|__main__\.py")
# Modules that may be imported, to look for a harmless class in them.
IMPORTABLE = re.compile(r"torch(\.utils(\.data)?|\.(nn|optim)(\.\w+)*)?|torchmetrics(\.\w+)*")
# Modules whose classes only compute. Others load files, or download networks, as BERTScore does.
HARMLESS = re.compile(
    r"torch\.(nn\.modules\.\w+|optim\.\w+|utils\.data\.dataset)"
    r"|torchmetrics\.(aggregation|collections|audio\.s[dn]r|text\.(bleu|[cw]er|perplexity)"
    r"|(classification|clustering|detection|nominal|regression|retrieval|segmentation|wrappers)\..+"
    r"|image\.(_deprecated|ergas|psnrb?|sam|ssim|tv|uqi|vif))"
)


def remember_blocks(config: Config) -> None:
    """Records that this user has trained these blocks: an empty file for each, named by a hash."""
    if any(isinstance(value, Refused) for _, value in walk(asdict(config))):
        return  # it is a stranger's config
    values = as_written(to_stored(config))
    del values["data"]["inferred"]  # which a run takes over from its checkpoint
    with contextlib.suppress(OSError):  # in a read-only home, the checkpoint may need `--trust`
        _record(config.package).mkdir(mode=0o700, parents=True, exist_ok=True)
        for name in _hashes(values):
            (_record(config.package) / name).touch(mode=0o600)


class Judge:
    """Judges the blocks of one checkpoint. It imports a module only once that has passed."""

    def __init__(self, package: Package, checkpoint: str | Path | None) -> None:
        self.package, self.source = package, package.folder.resolve()
        folders = {Path.cwd(), self.source.parents[1]}
        self.projects = {folder for folder in folders if (folder / "configs").is_dir()}
        self.folders = Path(checkpoint).expanduser().resolve().parents if checkpoint else ()

    def is_known(self, value: Any) -> bool:
        """Whether a block, or a module's name, was trained here or stands in `configs/`."""
        was_trained = os.path.exists(_record(self.package) / _hash(value))
        return was_trained or _hash(value) in self._in_configs

    def is_safe(self, target: str) -> bool:
        """Whether a target is the owner's or harmless. It takes the steps that `locate` will.

        It raises an ImportError if that cannot be told.
        """
        if target in MOVED.values():  # these only read and crop images
            return True
        parts, found = target.split("."), None
        if not all(parts) or any(name.startswith("__") for name in parts[1:]):
            return False
        known = self.is_known(target.rpartition(".")[0])
        for depth, name in enumerate(parts, 1):
            module = ".".join(parts[:depth])
            if depth > 1 and hasattr(found, name):
                found = getattr(found, name)
                is_submodule = inspect.ismodule(found) and found.__name__ == module
                if not is_submodule and not self._is_safe_object(found, known):
                    return False  # such as `os`, in a module that imports it
            elif IMPORTABLE.fullmatch(module) or self._is_own(module, known):
                found = importlib.import_module(module)
            else:
                return False
        return self._is_safe_object(found, known)

    def _is_safe_object(self, found: Any, known: bool) -> bool:
        module = getattr(found, "__module__", None)
        if not isinstance(module, str) or getattr(found, "__name__", "") == "load_model":
            return False  # a project's, which could be given trust=True
        if HARMLESS.fullmatch(module):
            return inspect.isclass(found)
        return module in sys.modules and self._is_own(module, known)

    def _is_own(self, module: str, known: bool) -> bool:
        """Whether a module is the owner's code. A `known` one may lie beside the checkpoint."""
        if module == "__main__" and not hasattr(sys.modules[module], "__file__"):
            return True  # a notebook
        if not (places := _places(module)):
            return False
        if any(map(_is_engine, places)):
            return False
        if all(place.is_relative_to(self.source) and _is_source(place) for place in places):
            return True
        if any(map(_is_installed, places)):
            return False
        return known or not self._may_be_downloaded(module, places)

    def _may_be_downloaded(self, module: str, places: list[Path]) -> bool:
        """Whether a module lies beside the checkpoint, or is a stranger to the git project."""
        depth = 2 if self.folders and self.folders[0].name == "checkpoints" else 1
        beside = set(self.folders[:depth]) - self.projects
        for place in _places(module.partition(".")[0]):
            top = place.parent if place.name == "__init__.py" else place
            if top in self.folders or top.parent in beside:
                return True
        return any(place.is_file() and _is_untracked(place) for place in places)

    @functools.cached_property
    def _in_configs(self) -> set[str]:
        hashes: set[str] = set()
        for file in (file for folder in self.projects for file in folder.glob("configs/**/*.y*ml")):
            with contextlib.suppress(InputError):  # it may be incomplete, or need a variable
                files = read_config_files(file)
                hashes |= _hashes(files.values)
                hashes |= _hashes(as_written(to_stored(make_config(self.package, files))))
        return hashes


def _places(module: str) -> list[Path]:
    """Returns a module's file, or a namespace package's folders. It imports only its parents."""
    if isinstance(file := getattr(sys.modules.get(module), "__file__", None), str):
        return [Path(file).resolve()]
    spec = None if module in sys.modules else importlib.util.find_spec(module)
    if spec is None and module not in sys.modules:
        raise ModuleNotFoundError(f"No module named {module!r}")
    if spec and spec.has_location:
        return [Path(str(spec.origin)).resolve()]
    folders = spec.submodule_search_locations if spec else vars(sys.modules[module]).get("__path__")
    return [Path(folder).resolve() for folder in folders or []]


def _is_source(place: Path) -> bool:
    return place.is_dir() or (place.suffix == ".py" and place.is_file())


def _is_installed(place: Path) -> bool:
    """Whether it is part of Python or of an installed package, or is anything but source."""
    inside = any(place.is_relative_to(Path(folder).resolve()) for folder in LIBRARIES)
    return (
        inside or not _is_source(place) or bool({"site-packages", "dist-packages"} & {*place.parts})
    )


def _is_engine(place: Path) -> bool:
    """It goes by the file, since `src.devicesafe.engine` would import the engine too."""
    return any(
        ENGINE.fullmatch(place.relative_to(folder).as_posix())
        for folder in place.parents
        if (folder / "devicesafe/__init__.py").exists()
    )


def _is_untracked(file: Path) -> bool:
    command = ["git", "-c", "core.fsmonitor=false", "--literal-pathspecs", "ls-files", "--others"]
    with contextlib.suppress(OSError):
        return bool(subprocess.run([*command, "--", file], capture_output=True).stdout)
    return False


def _record(package: Package) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, package.name, "trained-blocks")


def _hashes(values: dict[str, Any]) -> set[str]:
    """Hashes each block, and the name of its module."""
    blocks = [value for _, value in walk(values) if is_block(value)]
    modules = [str(block["_target_"]).rpartition(".")[0] for block in blocks]
    return set(map(_hash, [*blocks, *modules]))


def _hash(value: Any) -> str:
    def in_order(item: Any) -> Any:
        if isinstance(item, dict):
            return {repr(name): in_order(item[name]) for name in sorted(item, key=repr)}
        return [in_order(each) for each in item] if isinstance(item, list | tuple) else repr(item)

    return hashlib.sha256(json.dumps(in_order(value)).encode()).hexdigest()
