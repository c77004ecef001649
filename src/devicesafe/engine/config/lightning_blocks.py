"""Lets a config name a LightningModule and a LightningDataModule, and leave out what they bring."""

import inspect
import re
from dataclasses import fields
from typing import Any

from .nested import is_block, map_leaves
from .schema import DataConfig
from .targets import locate

ENGINES_KEYS = ("max_pixels", "inferred")  # which stay keys of `data` beside a `_target_`


def nest_data_module(values: dict[str, Any]) -> dict[str, Any]:
    """Moves `data: {_target_: ...}` to `data.module`, with each `${data.NAME}` that refers to it.

    A stored config has it there already, and then only overrides are moved.
    """
    data = values.get("data")
    if not isinstance(data, dict) or not (is_block(data) or is_block(data.get("module"))):
        return values
    module = {} if is_block(data) else data["module"]
    keys = ENGINES_KEYS if is_block(data) else [field.name for field in fields(DataConfig)]
    kept = {name: value for name, value in data.items() if name in keys}
    module = module | {name: value for name, value in data.items() if name not in keys}
    for name in module.keys() & kept.keys() - {"module"}:  # such as an argument called `fold`
        if kept[name] not in (None, {}):
            module[name] = kept.pop(name)
    nested: Any = values | {"data": {"train": {}, "val": {}} | kept | {"module": module}}

    def redirected(key: str, value: Any) -> Any:
        is_reference = isinstance(value, str) and is_block(data)
        return (
            re.sub(r"(\$\{(?:oc\.select:)?data\.)", r"\1module.", value) if is_reference else value
        )

    return map_leaves(redirected, nested)


def with_what_the_model_brings(values: dict[str, Any]) -> dict[str, Any]:
    """Empties the required keys that a LightningModule may leave out."""
    data = values.get("data") or {}
    if not isinstance(data, dict) or values.get("objective"):
        return values
    is_complete = {"loss", "optimizer"} <= values.keys() and data.get("train") and data.get("val")
    if is_complete or not _may_be_a_lightning_module(values.get("model"), not values.get("loss")):
        return values
    sets = {split: data.get(split) or {} for split in ("train", "val")}
    return {"loss": None, "optimizer": None} | values | {"data": data | sets}


def _may_be_a_lightning_module(block: Any, if_unknown: bool) -> bool:
    """Only building would show what a function returns, or why a class cannot be imported."""
    try:
        target = locate(block, "model")
    except Exception:
        return if_unknown and is_block(block)
    return hasattr(target, "training_step") if inspect.isclass(target) else if_unknown
