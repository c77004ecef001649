"""Writes a run's config, and finds the changes that make a config a different experiment."""

from collections.abc import Iterator
from dataclasses import asdict, fields, is_dataclass
from typing import Any

import yaml

from .credentials import without_keys
from .environment import digest, stored_reference
from .moved import migrate_target
from .nested import escape, map_leaves, walk
from .schema import Config

HEADER = b"# The resolved config of this run.\n"


def to_stored(config: Config) -> dict[str, Any]:
    """The config as checkpoints, config.yaml and loggers get it: without any credential.

    Text from the environment is stored as its reference. `environment` then lists those keys,
    each with a hash of the text.
    """
    hashes = {}

    def stored(key: str, value: Any) -> Any:
        if not (reference := stored_reference(key, value, config.references)):
            return value
        hashes[key] = None if key.startswith("trainer.") else reference.hash
        return reference.written

    values = map_leaves(stored, asdict(config))
    values["trainer"]["loggers"] = without_keys(values["trainer"]["loggers"])
    return values | ({"environment": hashes} if hashes else {})


def from_stored(saved: dict[str, Any]) -> dict[str, Any]:
    """Migrates an earlier release's config, in which an absent key may not mean its default."""
    saved = map_leaves(migrate_target, saved)
    trainer = {"sync_batchnorm": False} | saved.get("trainer", {})
    return {"rules_version": 1} | saved | {"trainer": trainer}


def as_written(stored: dict[str, Any]) -> dict[str, Any]:
    """A stored config as a config file spells it: each `${` is escaped, but in its references."""
    references = stored.get("environment", {})
    values = {name: value for name, value in stored.items() if name != "environment"}
    return map_leaves(lambda key, value: value if key in references else escape(value), values)


def to_yaml(config: Config) -> bytes:
    stored = to_stored(config)
    return HEADER + yaml.safe_dump(stored | as_written(stored), encoding="utf-8", sort_keys=False)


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
    old, new = (_experiment(side, metrics) for side in _comparable(from_stored(saved), config))
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def metrics_by_name(blocks: dict[str, Any] | None) -> dict[str, Any]:
    """Returns the metrics' blocks by name. A single block is named after its class."""
    if blocks and "_target_" in blocks:
        return {str(blocks["_target_"]).rpartition(".")[2].lower(): blocks}
    return {name: block for name, block in (blocks or {}).items() if block}


def _comparable(old: dict[str, Any], config: Config) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns both configs as they may be shown, with equal values where the text is the same.

    Either may hold a reference where the other holds the text, as an earlier release's does.
    """
    stored, texts = to_stored(config), dict(walk(asdict(config)))
    old_hashes, new_hashes = old.get("environment", {}), stored.get("environment", {})

    def with_hash(value: Any, hash: str | None) -> Any:
        return f"{value} {hash}" if hash else value

    new = map_leaves(lambda key, value: with_hash(value, new_hashes.get(key)), stored)
    shown = dict(walk(new))

    def as_new(key: str, value: Any) -> Any:
        if key in old_hashes:
            hash = new_hashes[key] if key in new_hashes else digest(str(texts.get(key)))
            same = key in shown and old_hashes[key] in (None, hash)
            return shown[key] if same else with_hash(value, old_hashes[key])
        if key in new_hashes:
            return shown[key] if config.references[texts[key]].matches(value) else "other text"
        return value

    return map_leaves(as_new, old), new


def _experiment(values: dict[str, Any], metrics: set[str]) -> dict[str, Any]:
    """Returns the settings that define the experiment, by dotted key."""
    blocks = metrics_by_name(values.get("metrics"))
    fixed = _fixed_keys(values, Config) | {"metrics": {name: blocks[name] for name in metrics}}
    settings = dict(flatten(fixed))
    if settings["trainer.precision"] in ("32", "64"):
        settings["trainer.precision"] += "-true"
    if patterns := values.get("param_groups"):  # the later pattern wins, so their order matters
        settings["the order of param_groups"] = [name for name in patterns if patterns[name]]
    if values.get("rules_version") != 1 and "split" in values.get("check", {}).get("skip", []):
        settings["check.skip"] = "split"  # the trial runs decide how the loss is put together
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
