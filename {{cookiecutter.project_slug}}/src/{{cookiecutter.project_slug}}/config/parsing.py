"""YAML as people mean it: `1e-3` is a number, `007` is text, and a key stands once."""

import re
from typing import Any

import yaml

from ..errors import InputError

# Taken as typed, so that a folder may be called 1.10 or no.
TEXT_KEYS = {"extends", "run_dir", "init_from", "root"}


class _Loader(yaml.SafeLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and implicit[0]:
            if re.fullmatch(r"0\d+|\d+(:\d+)+|\d{4}-\d\d?-\d.*", value):  # octal, base 60, a date
                return "tag:yaml.org,2002:str"
            if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+", value):
                return "tag:yaml.org,2002:float"
        return super().resolve(kind, value, implicit)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, value in node.value:
            if (name := str(key.value)) in seen:
                raise yaml.MarkedYAMLError(None, None, f"duplicate key {name}", key.start_mark)
            seen.add(name)
            if name in TEXT_KEYS and value.tag.endswith(("int", "float", "bool")):
                value.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


def parse(text: str | bytes, source: str) -> Any:
    """Given bytes, PyYAML tells UTF-8 from UTF-16 itself."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        invisible = isinstance(text, bytes) and re.search(b"\t|\xc2\xa0", text)
        hint = " Replace its tabs and non-breaking spaces with spaces." if invisible else ""
        raise InputError(f"{source}{line}: bad YAML: {error.problem}.{hint}") from None
    except yaml.YAMLError:
        raise InputError(f"{source} is not readable text: save it as UTF-8.") from None


def parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not all(key.split(".")):
        raise InputError(f"{override!r} is not of the form key=value.")
    as_typed = key.rpartition(".")[2] in TEXT_KEYS and text != "null"
    return key, text if as_typed else parse(text, override)
