"""Layers a config (defaults, files, `key=value`) and checks it. Imports no torch, to fail fast."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from ..errors import InputError, suggest
from .parsing import parse, parse_override
from .schema import Block, Config

# How a run was executed, as opposed to what it computed.
HARDWARE_KEYS = ("strategy", "accelerator", "devices", "num_nodes", "compile")


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> Config:
    path = Path(path).expanduser()
    return _finish({"run_dir": f"runs/{path.stem}", **_read(path)}, overrides)


def restore_config(saved: dict[str, Any], overrides: Sequence[str] = ()) -> Config:
    """A checkpoint's config, for use on whatever hardware is here."""
    trainer = {key: value for key, value in saved["trainer"].items() if key not in HARDWARE_KEYS}
    return _finish({**saved, "trainer": trainer}, overrides)


def flatten(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _read(path: Path, children: tuple[Path, ...] = ()) -> dict[str, Any]:
    if path.resolve() in children:
        raise InputError(f"{path} extends itself.")
    try:
        values = parse(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"cannot read the config {path}: {error.strerror}.") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold `key: value` lines.")
    if base := values.pop("extends", None):
        return _merge(_read(path.parent / str(base), (*children, path.resolve())), values)
    return values


def _merge(old: Any, new: Any) -> Any:
    if isinstance(old, list) and isinstance(new, dict) and all(str(k).isdigit() for k in new):
        if any(int(index) >= len(old) for index in new):
            raise InputError(f"the list {old} has no item {max(map(int, new))}.")
        return list(_merge({str(index): item for index, item in enumerate(old)}, new).values())
    if not isinstance(old, dict) or not isinstance(new, dict):
        return new
    if new.get("_target_", old.get("_target_")) != old.get("_target_"):
        return new  # the old arguments belong to the old target
    return old | {key: _merge(old.get(key), value) for key, value in new.items()}


def _is_argument(override: tuple[str, Any]) -> bool:
    key, value = override
    return not key.endswith("_target_") and not (isinstance(value, dict) and "_target_" in value)


def _finish(values: dict[str, Any], overrides: Sequence[str]) -> Config:
    # A new target clears its block, so it goes before its arguments.
    for key, value in sorted(map(parse_override, overrides), key=_is_argument):
        for part in reversed(key.split(".")):
            value = {part: value}
        values = _merge(values, value)
    values = _check_keys(values, Config)
    try:
        config = cast(Config, OmegaConf.to_object(OmegaConf.merge(Config, values)))
    except MissingMandatoryValue as error:
        raise InputError(f"the config lacks {error.full_key}.") from None
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    _check_ranges(config)
    devices = config.trainer.devices
    if devices != "auto" and (type(devices) is not int or devices < 1):
        raise InputError(f"trainer.devices must be auto or a count of 1 or more, not {devices}.")
    if not config.run_dir.strip():
        raise InputError("run_dir is empty.")
    return config


def _check_keys(values: Any, schema: Any, prefix: str = "") -> dict[str, Any]:
    """Covers what OmegaConf leaves: it suggests nothing, takes 2 for true and refuses 1e3."""
    if not isinstance(values, dict):
        raise InputError(f"{prefix[:-1]} must hold keys, not {values!r}.")
    types = {field.name: field.type for field in fields(schema)}
    checked = {}
    for key, value in values.items():
        if key not in types:
            nested = [
                f"{section}.{key}"
                for section, kind in types.items()
                if key in getattr(kind, "__dataclass_fields__", ())
            ]
            hint = f"Did you mean {prefix}{nested[0]}?" if nested else suggest(str(key), types)
            raise InputError(f"unknown key {prefix}{key}. {hint}")
        if is_dataclass(types[key]):
            value = _check_keys(value, types[key], f"{prefix}{key}.")
        elif types[key] in (Block, Block | None) and not isinstance(value, dict | None):
            if "${" not in str(value):
                raise InputError(f"{prefix}{key} must be a block with a _target_, not {value!r}.")
        elif types[key] is bool and type(value) in (int, float):
            raise InputError(f"{prefix}{key} must be true or false, not {value}.")
        elif types[key] in (int, int | None) and isinstance(value, float) and value.is_integer():
            value = int(value)
        checked[key] = value
    return checked


def _check_ranges(section: Any, prefix: str = "") -> None:
    for field in fields(section):
        key, value, limits = prefix + field.name, getattr(section, field.name), field.metadata
        if is_dataclass(value):
            _check_ranges(value, f"{key}.")
        elif "minimum" in limits and value is not None and not value >= limits["minimum"]:
            raise InputError(f"{key} must be at least {limits['minimum']}, not {value}.")
        elif "choices" in limits and value not in limits["choices"]:
            raise InputError(f"{key} cannot be {value}. {suggest(value, limits['choices'])}")
