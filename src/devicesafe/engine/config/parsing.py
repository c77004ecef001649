"""Parses YAML and overrides. `1e-3` is a number, `007` is text, and duplicate keys are refused."""

import re
from dataclasses import fields
from typing import Any

import yaml

from ...failures import InputError
from .conversion import NUMBER
from .limits import check_yaml
from .schema import Config

Key = tuple[str, ...]
YAML_TAG = "tag:yaml.org,2002:"
# The tag of an unquoted value, by its pattern, where YAML's own would surprise.
TAGS = {
    r"0\d+|\d+(:\d+)+|\d{4}-\d\d?-\d.*": YAML_TAG + "str",  # not octal, base 60 or a date
    rf"(?=.*[eE]){NUMBER}": YAML_TAG + "float",
}
PYTHON_TAGS = {"None": YAML_TAG + "null", rf"\((\s*{NUMBER}\s*,)+(\s*{NUMBER})?\s*\)": "!tuple"}


class _Loader(yaml.SafeLoader):
    """`by_hand`, it also takes Python's `None` and `(0.9, 0.999)`. In quotes they stay text."""

    def __init__(self, text: str | bytes, by_hand: bool) -> None:
        super().__init__(text)
        self.tags = TAGS | PYTHON_TAGS if by_hand else TAGS

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and implicit[0]:
            for pattern, tag in self.tags.items():
                if re.fullmatch(pattern, value):
                    return tag
        return super().resolve(kind, value, implicit)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value)) in seen:
                raise yaml.MarkedYAMLError(None, None, f"duplicate key {name}", key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)


_Loader.add_constructor("!tuple", lambda _, node: parse(f"[{node.value[1:-1]}]", node.value))


def parse(text: str | bytes, source: str, key: Key = (), by_hand: bool = True) -> Any:
    """Parses a whole config, or the value of `key`. Bytes may be UTF-8 or UTF-16."""
    try:
        check_yaml(text, source)
        loader = _Loader(text, by_hand)
        if (node := loader.get_single_node()) is None:
            return None
        _keep_text(node, key)
        return loader.construct_document(node)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        invisible = isinstance(text, bytes) and re.search(b"\t|\xc2\xa0", text)
        hint = " Replace its tabs and non-breaking spaces with spaces." if invisible else ""
        raise InputError(f"{source}{line}: bad YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, UnicodeError):
        raise InputError(f"{source} is not readable text: save it as UTF-8.") from None
    except InputError:
        raise
    except ValueError as error:  # such as a number with thousands of digits
        raise InputError(f"{source}: bad YAML: {error}.") from None


def parse_override(override: str) -> tuple[Key, Any]:
    """Splits `a.b=value` into the key ("a", "b") and the parsed value."""
    name, equals, text = override.partition("=")
    if name.startswith("~"):
        raise InputError(f"to remove {name[1:]}, write {name[1:]}=null.")
    key = tuple(name.lstrip("+").split("."))  # Hydra marks a new key with +
    if not equals or not all(key):
        raise InputError(f"{override!r} is not of the form key=value.")
    as_typed = _is_text(key) and text not in ("null", "None")
    value = text if as_typed else parse(text, f"{override:.200}", key)
    if key[0] == "param_groups" and len(key) > 2:  # the dots in a pattern do not nest
        whole_group = isinstance(value, dict | None)
        rest = [".".join(key[1:])] if whole_group else [".".join(key[1:-1]), key[-1]]
        key = (key[0], *rest)
    return key, value


def _is_text(key: Key) -> bool:
    """Whether a key names a file or folder, whose name may look like a number or a truth value."""
    if key[:1] == ("data",):
        return key[-1] == "root"
    names = [field.name for field in fields(Config) if field.metadata.get("text")]
    return key[:1] == ("extends",) or (len(key) == 1 and key[0] in names)


def _keep_text(node: yaml.Node, key: Key) -> None:
    """Marks file and folder names as strings, so that 1.10 or no stay as typed."""
    if isinstance(node, yaml.MappingNode):
        for name, child in node.value:
            _keep_text(child, (*key, str(name.value)))
    elif isinstance(node, yaml.SequenceNode):
        for index, child in enumerate(node.value):
            _keep_text(child, (*key, str(index)))
    elif node.tag.endswith(("int", "float", "bool", "tuple")) and _is_text(key):
        node.tag = YAML_TAG + "str"
