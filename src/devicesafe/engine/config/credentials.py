"""Recognises credentials by their names, and keeps a logger's own key out of what is stored."""

import re
from typing import Any

from ...failures import HIDDEN, conceal, credentials
from .nested import is_block, walk
from .schema import Config

# The name of an environment variable or of a logger's argument: HF_TOKEN, api_key, PGPASSWORD.
NAME = (
    r"[\w-]*(?:token|secret|password|passwd|passphrase|credentials?|authorization|apikey|_pwd"
    r"|(?<![a-z])(?<!experiment_)(?:key|pass|pat|auth))(?![a-z])[\w-]*"
)
# Any other block's argument is judged more narrowly, as `pad_token` or `label_key` is a setting.
ARGUMENT = r"\w*(api_?key|access_key|secret(_key)?|password)|(\w*(api|auth|access|hf|hub)_)?token"
PASSWORD_IN_URL = re.compile(r"(?<=://)([^/:@\s]*):([^/\s]+)@")


def is_credential(name: str) -> bool:
    return bool(re.fullmatch(NAME, name, re.IGNORECASE))


def takes_credential(key: str) -> bool:
    """Whether the argument at this dotted key is meant for a credential."""
    name = key.rpartition(".")[2]
    if key.startswith("trainer.loggers."):
        return is_credential(name)
    return bool(re.fullmatch(ARGUMENT, name, re.IGNORECASE))


def without_keys(loggers: Any) -> Any:
    """Copies loggers' blocks without their credentials. A reference to one stays."""
    if isinstance(loggers, dict):
        return {name: without_keys(v) for name, v in loggers.items() if not _is_key(name, v)}
    if isinstance(loggers, list):
        return [without_keys(item) for item in loggers]
    if isinstance(loggers, str):
        return PASSWORD_IN_URL.sub(lambda m: m[0] if _is_reference(m[2]) else f"{m[1]}@", loggers)
    return loggers


def conceal_credentials(config: Config) -> None:
    """Keeps a config's credentials out of messages, provenance.json and the git patch."""
    for reference in config.references.values():
        for text in reference.credentials:
            conceal(text)
    for key, value in walk(config.trainer.loggers):
        if isinstance(value, str) and _is_key(key.rpartition(".")[2], value):
            conceal(value)
        elif isinstance(value, str) and (url := PASSWORD_IN_URL.search(value)):
            conceal(url[2])


def censored(argument: str) -> str:
    """Hides the credentials in one argument of a command line, such as `key=value`."""
    key, _, value = argument.partition("=")
    if "loggers" in argument and not _is_reference(value):
        if value and is_credential(key.rpartition(".")[2]) and "_target_" not in value:
            return f"{key}={HIDDEN}"
        inline = rf"""\b({NAME}['"]?\s*:\s*)('[^']*'|"[^"]*"|[^\s,{{}}][^,}}]*)"""
        argument = re.sub(
            inline, lambda m: m[0] if "${" in m[2] else m[1] + HIDDEN, argument, flags=re.IGNORECASE
        )
        argument = without_keys(argument)
    for text in credentials():
        argument = argument.replace(text, HIDDEN)
    return argument


def _is_key(name: Any, value: Any) -> bool:
    harmless = isinstance(value, bool | None) or is_block(value) or _is_reference(value)
    return is_credential(str(name)) and not harmless


def _is_reference(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"(\w+ )?\$\{oc\.env:[^{}]*\}", value))
