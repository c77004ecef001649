"""Merges a config from the defaults, its files and `key=value` overrides, and checks it."""

import re
from collections.abc import Collection, Sequence
from dataclasses import asdict, fields, replace
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple, cast

from omegaconf import OmegaConf, open_dict
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from ...failures import InputError
from ..package import Package
from .checks import check_folders, check_keys, check_values, sweep_hint
from .conversion import as_numbers
from .credentials import conceal_credentials
from .datasets import complete_datasets, shared_arguments
from .environment import find_references, noting_variables
from .habits import translate_blocks
from .lightning_blocks import nest_data_module, with_what_the_model_brings
from .limits import MAX_BYTES, MAX_DEPTH, check_depth, check_references
from .moved import migrate_target
from .nested import escape, is_block, map_leaves
from .parsing import Key, parse, parse_override
from .saved import HEADER, from_stored
from .schema import Config

MAX_FILES = 100


class ConfigFiles(NamedTuple):
    """A config file and those that it extends, as they were when they were read."""

    name: str
    contents: list[dict[str, Any]]

    @property
    def values(self) -> dict[str, Any]:
        return reduce(_merge, self.contents)


def load_config(package: Package, path: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Reads a config file and those that it extends. Any mistake raises an InputError."""
    return make_config(package, read_config_files(path), overrides)


def read_config_files(path: str | Path) -> ConfigFiles:
    files: dict[Path, dict[str, Any]] = {}
    _read(Path(path).expanduser(), files)
    return ConfigFiles(Path(path).stem, list(files.values()))


def make_config(package: Package, files: ConfigFiles, overrides: Sequence[str] = ()) -> Config:
    values = map_leaves(migrate_target, translate_blocks(override(files.values, overrides)))
    values = with_what_the_model_brings(nest_data_module(values))
    if is_default := values.get("run_dir") is None:
        values["run_dir"] = escape(f"runs/{files.name}")
    check_references(values)
    referred_to = re.findall(r"\$\{\s*(?:oc\.select:\s*)?\.*([\w-]+)", f"{files}{overrides}")
    variables = (values.keys() & referred_to) - {field.name for field in fields(Config)}
    check_folders(config := resolve(values, variables))
    if config.data.holds_out and config.data.val:
        references = config.references
        values = _merge(values, {"data": {"val": escape(shared_arguments(config.data))}})
        config = resolve(values, variables)
        config.references |= references
    config.default_run_dir, config.unresolved = config.run_dir if is_default else None, values
    config.package = package
    return config


def in_folder(config: Config, run_dir: str) -> Config:
    """Copies the config with another run_dir, and updates `${run_dir}` in callbacks and loggers."""
    variables = config.unresolved.keys() - {field.name for field in fields(Config)}
    before, after = (
        resolve(config.unresolved | {"run_dir": escape(name)}, variables)
        for name in (config.run_dir, run_dir)
    )
    moved = {
        key: getattr(after.trainer, key)
        for key in ("callbacks", "loggers")
        # Otherwise Python code has changed it.
        if getattr(before.trainer, key) == getattr(config.trainer, key)
    }
    relocated = replace(config, run_dir=run_dir, trainer=replace(config.trainer, **moved))
    relocated.default_run_dir, relocated.package = run_dir, config.package
    relocated.references |= after.references
    return relocated


def _read(path: Path, files: dict[Path, dict[str, Any]], children: tuple[Path, ...] = ()) -> None:
    """Adds the file to `files`, after those that it extends.

    A file counts once, so that of two with a common base the later does not undo the earlier.
    """
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the config {path}: {error.strerror}.") from None
    if path.resolve() in files:
        return
    if path.resolve() in children:
        raise InputError(f"{path} extends itself.")
    if len(children) > MAX_DEPTH or len(files) > MAX_FILES:
        raise InputError(
            f"{children[0]} extends too many files: the limit is {MAX_DEPTH} levels, "
            f"and {MAX_FILES} files."
        )
    values = parse(text, str(path), by_hand=not text.startswith(HEADER))
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold `key: value` lines.")
    if text.startswith(HEADER):
        values = from_stored(values)
        values.pop("environment", None)
        if _has_moved(path, values):
            values["run_dir"] = escape(str(path.parent))
    trainer = values.get("trainer")
    if isinstance(trainer, dict) and trainer.get("max_epochs") not in (None, -1):
        trainer.setdefault("max_steps", None)  # an inherited limit must not cut the epochs short
    bases = values.pop("extends", None) or []
    for base in bases if isinstance(bases, list) else [bases]:
        if not isinstance(base, str):
            raise InputError(f"{path}: extends must be a file's name or a list of them.")
        _read(path.parent / base, files, (*children, path.resolve()))
    files[path.resolve()] = values


def _has_moved(path: Path, values: dict[str, Any]) -> bool:
    """Whether a run's config.yaml lies in its run folder, but names another as `run_dir`."""
    in_run_folder = path.name == "config.yaml" and path.with_name("checkpoints").is_dir()
    named = Path(str(values.get("run_dir"))).expanduser()
    return in_run_folder and named.resolve() != path.parent.resolve()


def _merge(old: Any, new: Any) -> Any:
    """Merges `new` over `old`. A different `_target_` replaces the whole block."""
    if isinstance(old, list) and isinstance(new, dict) and all(str(k).isdigit() for k in new):
        if any(int(index) >= len(old) for index in new):
            raise InputError(f"the list {old} has no item {max(map(int, new))}.")
        return list(_merge({str(index): item for index, item in enumerate(old)}, new).values())
    if not isinstance(old, dict) or not isinstance(new, dict):
        return new
    if new.get("_target_", old.get("_target_")) != old.get("_target_"):
        return new  # the old arguments belong to the old target
    return old | {key: _merge(old.get(key), value) for key, value in new.items()}


def override(values: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    parsed = list(map(parse_override, overrides))
    if dict(parsed).get(("trainer", "max_epochs")) not in (None, -1):
        parsed.insert(0, (("trainer", "max_steps"), None))  # as in a file
    # A new target clears its block, so it goes before its arguments.
    for key, value in sorted(parsed, key=_is_argument):
        check_depth(len(key), key[0])
        for part in reversed(key):
            value = {part: value}
        values = _merge(values, value)
    return values


def _is_argument(setting: tuple[Key, Any]) -> bool:
    key, value = setting
    return key[-1] != "_target_" and not is_block(value)


def resolve(values: dict[str, Any], variables: Collection[str] = ()) -> Config:
    """Resolves `${...}`, checks the values, and builds the Config.

    `variables` are the user's own top-level keys, which exist only for `${...}` to refer to.
    """
    keys = {key: value for key, value in values.items() if key not in variables}
    if keys.get("objective"):
        keys.setdefault("loss", None)
    if keys.get("optimizers"):
        keys.setdefault("optimizer", None)
    data = keys.get("data")
    if isinstance(data, dict) and (data.get("folds") or data.get("val_share")):
        keys["data"] = data | {"val": data.get("val") or {}}
    try:
        with noting_variables() as read:
            merged = OmegaConf.merge(Config, check_keys(keys, Config))
            with open_dict(merged):
                merged.merge_with({name: values[name] for name in variables})
            config = replace(cast(Config, OmegaConf.to_object(merged)))  # without the variables
    except MissingMandatoryValue as error:
        raise InputError(f"the config lacks {error.full_key}.") from None
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        if "Unsupported interpolation" in reason:
            reason += ". Write ${key} or ${oc.env:NAME}."
        raise InputError(f"{error.full_key}: {reason}{sweep_hint(error.value)}") from None
    except RecursionError:
        raise InputError("the config's ${...} references are nested too deeply.") from None
    config.references |= find_references(asdict(config), values, read)
    conceal_credentials(config)
    for key in ("optimizer", "optimizers", "param_groups", "scheduler"):
        setattr(config, key, as_numbers(getattr(config, key)))
    check_values(config)
    complete_datasets(config.data)
    return config
