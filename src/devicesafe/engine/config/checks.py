"""Checks a config's keys before OmegaConf reads them, and its values afterwards."""

import os
import re
from dataclasses import fields, is_dataclass
from types import NoneType
from typing import Any

from ...failures import InputError, suggest
from .conversion import as_whole_number, from_text, kinds_of
from .environment import read_variable
from .habits import advice_for, translate
from .saved import flatten
from .schema import Block, Config


def check_keys(values: Any, schema: Any, prefix: str = "") -> dict[str, Any]:
    """Refuses unknown keys with a suggestion, and converts values where OmegaConf would not.

    OmegaConf alone would accept 2 for true, and refuse 1e3 for an integer.
    """
    if not isinstance(values, dict):
        example = f"{prefix}{fields(schema)[0].name}"
        raise InputError(f"{prefix[:-1]} must hold keys, such as {example}, not {values!r}.")
    types = {field.name: field.type for field in fields(schema)}
    checked = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        if name not in types:
            raise InputError(f"unknown key {key}. {_hint(str(name), list(types))}")
        kind = types[name]
        if kind in (int, int | None, float | None):
            value = _from_environment(value, kind)
        value = as_whole_number(translate(key, value), kind)
        if is_dataclass(kind):
            value = check_keys(value, kind, f"{key}.")
        elif NoneType in kinds_of(kind) and value in ("none", ""):
            value = None
        elif kind in (Block, Block | None) and not isinstance(value, dict | None):
            if "${" not in str(value):
                raise InputError(
                    f"{key} must be a block with a _target_, not {value!r}. Set the keys below "
                    "it, or choose a file with --config."
                )
        elif kind == list[str] and isinstance(value, str) and "${" not in value:
            value = [value]
        elif kind in (bool, bool | None) and type(value) in (int, float):
            raise InputError(f"{key} must be true or false, not {value}.")
        checked[name] = value
    return checked


def check_values(config: Config) -> None:
    """Checks ranges and choices, and converts values that `${oc.env:...}` gave as text."""
    trainer = config.trainer
    for name in ("accelerator", "precision", "devices", "deterministic"):
        setattr(trainer, name, translate(f"trainer.{name}", getattr(trainer, name)))
    _check_ranges(config)
    trainer.devices = devices = from_text(trainer.devices, int)
    if devices != "auto" and (type(devices) is not int or devices < 1):
        raise InputError(f"trainer.devices must be auto or a count of 1 or more, not {devices}.")
    trainer.deterministic = mode = from_text(trainer.deterministic, bool)
    if mode != "warn" and not isinstance(mode, bool):
        raise InputError(f"trainer.deterministic must be true, false or warn, not {mode}.")
    if trainer.max_steps is None and trainer.max_epochs is None:
        raise InputError("set trainer.max_steps or trainer.max_epochs.")
    if (share := config.data.val_share) is not None and not 0 < share < 1:
        raise InputError(f"data.val_share must lie between 0 and 1, such as 0.1, not {share:g}.")


def check_folders(config: Config) -> None:
    """Refuses an empty folder name, which Python would take for the working directory."""
    for key, value in flatten({"run_dir": config.run_dir, "data": vars(config.data)}):
        if (key == "run_dir" or key.endswith(".root")) and not str(value).strip():
            raise InputError(f"{key} is empty. For the working directory, write a dot.")


def sweep_hint(value: Any) -> str:
    return " To try several values, use `sweep`." if isinstance(value, str) and "," in value else ""


def _from_environment(value: Any, kind: Any) -> Any:
    """Resolves `${oc.env:NAME}` for a key that takes a number. OmegaConf refuses 1e3 and None."""
    reference = re.fullmatch(r"\$\{oc\.env:(\w+)(,[^{}]*)?\}", str(value))
    if reference and os.environ.get(reference[1]):
        return from_text(read_variable(reference[1]), kind)
    return value


def _hint(name: str, siblings: list[str]) -> str:
    """Guesses what an unknown key meant: a key of another section or another tool, or a typo."""
    for section in fields(Config):
        if name == section.name:
            return f"Did you mean {name}, at the top level?"
        if name in getattr(section.type, "__dataclass_fields__", ()):
            return advice_for(name) or f"Did you mean {section.name}.{name}?"
    typo = suggest(name, siblings, likeness=0.75)
    return advice_for(name) or typo or "config-keys.md in the manual lists the keys."


def _check_ranges(section: Any, prefix: str = "") -> None:
    for field in fields(section):
        key, value, limits = prefix + field.name, getattr(section, field.name), field.metadata
        if is_dataclass(value):
            _check_ranges(value, f"{key}.")
        elif "minimum" in limits and value is not None and not value >= limits["minimum"]:
            raise InputError(f"{key} must be at least {limits['minimum']}, not {value}.")
        elif "choices" in limits and value not in limits["choices"]:
            hint = suggest(value, limits["choices"], likeness=0.8)
            raise InputError(f"{key} cannot be {value}. {hint}{sweep_hint(value)}")
