"""Writes a run's config, and finds the changes that make a config a different experiment."""

import re
from collections.abc import Iterator
from dataclasses import asdict, fields, is_dataclass
from typing import Any

import yaml

from .schema import Config

HEADER = b"# The resolved config of this run.\n"


def to_stored(config: Config) -> dict[str, Any]:
    """The config as checkpoints, config.yaml and loggers get it."""
    return asdict(config)


def from_stored(saved: dict[str, Any]) -> dict[str, Any]:
    """Adds the keys whose absence from an earlier release's config does not mean their default."""
    trainer = {"sync_batchnorm": False} | saved.get("trainer", {})
    return {"rules_version": 1} | saved | {"trainer": trainer}


def to_yaml(config: Config) -> bytes:
    return HEADER + yaml.safe_dump(escape(to_stored(config)), encoding="utf-8", sort_keys=False)


def escape(value: Any) -> Any:
    """Escapes each `${` in a resolved config, which would be resolved again when read back."""
    if isinstance(value, dict):
        return {name: escape(item) for name, item in value.items()}
    if isinstance(value, list):
        return [escape(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def flatten(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each value of a nested dict with its dotted key."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def changes(saved: dict[str, Any], config: Config) -> dict[str, tuple[Any, Any]]:
    """Returns (old, new) for each key that makes `config` a different experiment than `saved`."""
    # A metric may come and go, but under one name it must stay the same.
    metrics = metrics_by_name(saved.get("metrics")).keys() & metrics_by_name(config.metrics).keys()
    old, new = _experiment(from_stored(saved), metrics), _experiment(to_stored(config), metrics)
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def metrics_by_name(blocks: dict[str, Any] | None) -> dict[str, Any]:
    """Returns the metrics' blocks by name. A single block is named after its class."""
    if blocks and "_target_" in blocks:
        return {str(blocks["_target_"]).rpartition(".")[2].lower(): blocks}
    return {name: block for name, block in (blocks or {}).items() if block}


def _experiment(values: dict[str, Any], metrics: set[str]) -> dict[str, Any]:
    """Returns the settings that define the experiment, by dotted key."""
    blocks = metrics_by_name(values.get("metrics"))
    fixed = _fixed_keys(values, Config) | {"metrics": {name: blocks[name] for name in metrics}}
    settings = dict(flatten(fixed))
    if settings["trainer.precision"] in ("32", "64"):
        settings["trainer.precision"] += "-true"
    if patterns := values.get("param_groups"):  # the later pattern wins, so their order matters
        settings["the order of param_groups"] = [name for name in patterns if patterns[name]]
    return settings


def _fixed_keys(values: dict[str, Any], schema: Any) -> dict[str, Any]:
    """Picks the keys that a resumed run cannot change. A missing one takes its default."""
    fixed = {}
    for field in fields(schema):
        if is_dataclass(field.type):
            fixed[field.name] = _fixed_keys(values.get(field.name, {}), field.type)
        elif not field.metadata.get("may_change"):
            fixed[field.name] = values.get(field.name, field.default)
    return fixed
