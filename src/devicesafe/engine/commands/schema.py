"""The `schema` command: describes the config's keys, for an editor or for the manual."""

import json

from ..config.json_schema import json_schema
from ..config.key_table import key_table
from .outcome import Outcome


def schema(markdown: bool = False) -> Outcome:
    """The text of config.schema.json, or with `markdown` that of docs/config-keys.md."""
    return Outcome(key_table() if markdown else json.dumps(json_schema(), indent=2))
