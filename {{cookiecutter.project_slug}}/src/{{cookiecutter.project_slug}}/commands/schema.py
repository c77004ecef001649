import json

from ..config.json_schema import json_schema
from . import Outcome


def schema() -> Outcome:
    """What config.schema.json holds."""
    return Outcome(json.dumps(json_schema(), indent=2))
