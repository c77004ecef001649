"""The dataclasses as a JSON Schema, with which an editor completes and checks a config."""

import re
import typing
from dataclasses import Field, fields, is_dataclass
from types import NoneType, UnionType
from typing import Any

from omegaconf import MISSING

from .habits import ALIASES
from .schema import Config

TYPES: dict[Any, str] = {int: "integer", float: "number", bool: "boolean", str: "string"}
TYPES |= {dict: "object", list: "array", NoneType: "null"}
# A user's own top-level keys go by these names, since an editor cannot see what `${...}` refers to.
VARIABLES = r"^(_.*|.*_dir|.*_root|paths|vars)$"


def json_schema() -> dict[str, Any]:
    schema = _section(Config, "")
    schema["properties"]["extends"] = {
        "description": "Config files that this one builds on. A later file overrides an earlier.",
        "type": ["string", "array"],
        "items": {"type": "string"},
    }
    data_module = {"type": "object", "required": ["_target_"]}
    schema["properties"]["data"] = {"anyOf": [schema["properties"]["data"], data_module]}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        **schema,
        "patternProperties": {VARIABLES: {}},
        "definitions": {"reference": {"type": "string", "pattern": r"\$\{|^None$"}},
    }


def _section(section: Any, prefix: str) -> dict[str, Any]:
    """No key is required, since another file or the command line may give it."""
    properties = {}
    for field in fields(section):
        key = prefix + field.name
        entry = _section(field.type, f"{key}.") if is_dataclass(field.type) else _key(field, key)
        if "description" in field.metadata:
            entry["description"] = field.metadata["description"]
        properties[field.name] = entry
    return {"type": "object", "additionalProperties": False, "properties": properties}


def _key(field: Field, key: str) -> dict[str, Any]:
    entry: dict[str, Any] = {}
    if type(field.default) in TYPES and field.default != MISSING:
        entry["default"] = field.default
    if field.type is Any:
        return entry
    kinds = typing.get_args(field.type) if isinstance(field.type, UnionType) else [field.type]
    value: dict[str, Any] = {"type": [TYPES[typing.get_origin(kind) or kind] for kind in kinds]}
    if "object" in value["type"]:
        value["properties"] = {"_target_": {"type": "string"}}
    if "array" in value["type"]:
        value["type"].append("string")  # a single value counts as a list of one
    if "minimum" in field.metadata:
        value["minimum"] = field.metadata["minimum"]
    options = [value] if "choices" not in field.metadata else []
    if words := [*field.metadata.get("choices", ()), *ALIASES.get(key, ())]:
        numbers = [int(word) for word in words if re.fullmatch(r"-?\d+", word)]
        options.append({"enum": [*words, *numbers]})
    return entry | {"anyOf": [*options, {"$ref": "#/definitions/reference"}]}
