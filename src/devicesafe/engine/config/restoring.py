"""Rebuilds a checkpoint's config. What may not be used is marked, and fails only if it is built."""

from collections.abc import Sequence
from dataclasses import asdict, fields, is_dataclass
from pathlib import Path
from typing import Any

from ...failures import InputError
from ..package import Package
from .checks import check_folders
from .datasets import like_validation
from .environment import check_stored
from .habits import translate_blocks
from .lightning_blocks import nest_data_module
from .limits import check_references
from .loading import override, resolve
from .nested import children, escape, is_block, map_leaves, walk
from .saved import as_written, from_stored
from .schema import Config, TrainerConfig
from .targets import Refused
from .trust import Judge


def restore_config(
    package: Package,
    saved: dict[str, Any],
    overrides: Sequence[str] = (),
    trust: bool = False,
    checkpoint: str | Path | None = None,
) -> Config:
    """Rebuilds a checkpoint's config, without its hardware settings and its limits on the data."""
    saved = from_stored(saved)
    for field in fields(TrainerConfig):
        if "training_only" in field.metadata:
            saved["trainer"].pop(field.name, None)
    if data := saved.get("data"):  # judge each dataset as it will be built
        others = data.get("other_val") or {}
        others = {name: like_validation(data.get("val"), others[name]) for name in others}
        test = like_validation(data.get("val"), data.get("test"))
        saved["data"] = data | {"test": test, "other_val": others or None}
    hashes, written = saved.get("environment", {}), as_written(saved)
    if overrides:
        written = translate_blocks(written)
    given = dict(walk(override({}, overrides)))  # which is the user's own
    reasons = {} if trust else _distrust(written, hashes, Judge(package, checkpoint), checkpoint)

    def resolvable(key: str, value: Any) -> Any:
        if key not in hashes or not isinstance(value, str):
            return value
        try:
            check_stored(key, value, hashes[key])
        except InputError as error:
            reasons.setdefault(value, str(error))
        return escape(value) if value in reasons else value

    def marked(key: str, value: Any) -> Any:
        if not isinstance(value, str) or given.get(key) == value:
            return value
        reason = reasons.get(value) or reasons.get(escape(value))
        return Refused.because(value, reason) if reason else value

    values = override(map_leaves(resolvable, written), overrides)
    if overrides:
        check_references(values := nest_data_module(translate_blocks(values)))
    config = resolve(values)
    config.package = package
    if overrides:
        check_folders(config)
    for name, value in map_leaves(marked, asdict(config)).items():
        if is_dataclass(section := getattr(config, name)):
            vars(section).update(value)
        else:
            setattr(config, name, value)
    return config


def _distrust(
    written: dict[str, Any], hashes: dict[str, Any], judge: Judge, checkpoint: str | Path | None
) -> dict[str, str]:
    """Maps each target that may not be called, and each reference that may not be read, to why."""
    refused, missing, actions = [], {}, []

    def visit(key: str, value: Any) -> None:
        if is_block(value) and judge.is_known(value):
            return
        if is_block(value) and isinstance(target := value["_target_"], str):
            try:
                if not judge.is_safe(target):
                    refused.append(target)
                    actions.append(f"call {_as_call(value)} for {key}")
            except ImportError as error:
                missing[target] = _printable(f"{key}._target_: cannot find {target}: {error}.")
        for name, item in children(value):
            visit(f"{key}.{name}", item)
        if key in hashes and isinstance(value, str):
            refused.append(value)
            actions.append(f"read {value} for {key}")

    for key, value in written.items():
        visit(key, value)
    refusal = (
        f"{checkpoint or 'the checkpoint'} would {_printable('; '.join(actions))}. A call can run "
        "any command. If you trust its author, add --trust, or trust=True in Python."
    )
    return missing | dict.fromkeys(refused, refusal)


def _as_call(block: dict[str, Any]) -> str:
    arguments = (f"{name}={value!r:.200}" for name, value in block.items() if name != "_target_")
    return f"{block['_target_']}({', '.join(arguments)})"


def _printable(text: str) -> str:
    """Keeps a stranger's text on one line, and from hiding anything with control characters."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
