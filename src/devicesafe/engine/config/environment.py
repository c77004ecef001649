"""Finds the text that `${oc.env:NAME}` has put into a config, so that runs store its reference.

Numbers, truth values and existing paths are settings that anyone may read, and are stored as such.
"""

import contextlib
import hashlib
import itertools
import os
import re
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from omegaconf import OmegaConf
from omegaconf.resolvers import oc

from ...failures import HIDDEN, SHORTEST_SECRET, InputError, conceal
from .conversion import NUMBER
from .credentials import is_credential, takes_credential
from .nested import escape, walk

# A reference in a stored value, or an escaped `${`. Nothing else in a checkpoint is resolved.
STORED = re.compile(r"(\\*)\$\{(?:oc\.env:([^{},]+)(,null|,'')?\})?")
# Keys whose text is no secret, as it must be a folder, one of a few choices, or the name of code.
PUBLIC_KEYS = re.compile(r"((trainer|checkpoint|check)\.)?\w+|.*\._target_")

_read: ContextVar[dict[str, str]] = ContextVar("read")  # each variable's reference, by name


@dataclass(frozen=True)
class Reference:
    """How a value that holds text from the environment is stored, and compared."""

    written: str  # such as "Bearer ${oc.env:TOKEN}"
    public: tuple[str, ...] = field(repr=False)  # the text around its credentials
    credentials: tuple[str, ...] = field(repr=False)

    @property
    def hash(self) -> str | None:
        """Tells experiments apart. A credential has no part in it, so that it can be renewed."""
        return digest(HIDDEN.join(self.public)) if any(self.public) else None

    def matches(self, text: Any) -> bool:
        """Whether `text` is this value, with any credentials."""
        return bool(re.fullmatch(".*".join(map(re.escape, self.public)), str(text), re.DOTALL))


def read_variable(name: str, *default: Any) -> str | None:
    """OmegaConf's `oc.env`, which also notes what it reads."""
    if (read := _read.get(None)) is not None and name in os.environ:
        optional = {"(None,)": ",null", "('',)": ",''"}.get(repr(default), "")
        read[name] = f"${{oc.env:{name}{optional}}}"
        if not _is_public(os.environ[name], is_credential(name)):
            conceal(os.environ[name], HIDDEN if is_credential(name) else read[name])
    return oc.env(name, *default)


@contextlib.contextmanager
def noting_variables() -> Iterator[dict[str, str]]:
    """Yields a dict that gets the reference of each variable read in the block, by its name."""
    # Each time, since other code can replace or clear the resolvers.
    OmegaConf.register_resolver("oc.env", read_variable, replace=True, annotation_validation="off")
    previous = _read.set({})
    try:
        yield _read.get()
    finally:
        _read.reset(previous)


def find_references(
    resolved: dict[str, Any], unresolved: dict[str, Any], read: dict[str, str]
) -> dict[str, Reference]:
    """Maps each resolved value that holds private text from the variables `read` to its reference.

    It looks at the results, so it does not matter through which other keys the text came.
    """
    typed = {value for _, value in walk(unresolved) if isinstance(value, str)}
    texts = {key: value for key, value in walk(resolved) if isinstance(value, str)}
    private, secret = {}, set()
    for name, reference in read.items():
        text = os.environ[name]
        keys = [key for key in texts if texts[key] == text]
        marked = is_credential(name) or any(map(takes_credential, keys))
        if not _is_public(text, marked):
            private[text] = reference
            secret |= {text} if marked else set()
    if any(len(text) >= SHORTEST_SECRET and text in resolved["run_dir"] for text in secret):
        raise InputError("run_dir would show a credential from the environment: choose another.")
    return {
        text: _reference(text, private, secret)
        for text in texts.values()
        if text in private or (text not in typed and any(part in text for part in private))
    }


def stored_reference(key: str, value: Any, references: dict[str, Reference]) -> Reference | None:
    """Returns the reference to store in place of a value, if there is one."""
    if not isinstance(value, str) or value not in references or PUBLIC_KEYS.fullmatch(key):
        return None
    reference = references[value]
    return None if _exists(value) and not reference.credentials else reference


def check_stored(key: str, written: str, hash: str | None) -> None:
    """Raises unless a stored reference will give the text that it gave in training."""
    # All that each part of the text may be. A credential was hashed as HIDDEN.
    parts, end = [], 0
    for match in STORED.finditer(written):
        slashes, name, optional = match.groups()
        parts.append([written[end : match.start()] + slashes[: len(slashes) // 2]])
        end = match.end()
        if len(slashes) % 2:
            parts.append([match[0][len(slashes) :]])
        elif not name:
            raise InputError(f"{key} is damaged in the checkpoint: give {key}=VALUE.")
        elif name not in os.environ and not optional:
            raise InputError(f"{key} was trained with ${{oc.env:{name}}}: set {name}, or {key}.")
        else:
            parts.append([os.environ.get(name, ""), HIDDEN])
    texts = ("".join(each) + written[end:] for each in itertools.product(*parts))
    if hash and hash not in map(digest, texts):
        raise InputError(f"{key} was trained with another {written}: restore that, or set {key}.")


def digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:12]


def _reference(text: str, private: dict[str, str], secret: set[str]) -> Reference:
    longest_first = sorted(private, key=len, reverse=True)
    *parts, tail = re.split(f"({'|'.join(map(re.escape, longest_first))})", text)
    written, public = "", [""]
    for before, value in zip(parts[::2], parts[1::2], strict=True):
        slashes = len(before) - len(before.rstrip("\\"))  # which would escape the reference
        written += escape(before) + "\\" * slashes + private[value]
        public[-1] += before if value in secret else before + value
        public += [""] if value in secret else []
    public[-1] += tail
    return Reference(written + escape(tail), tuple(public), tuple(secret.intersection(parts)))


def _is_public(text: str, is_marked: bool) -> bool:
    if re.fullmatch(NUMBER, text.strip()):
        return not is_marked or len(text) < SHORTEST_SECRET  # PAD_TOKEN=0, but no long PIN
    return text.strip().lower() in ("", "true", "false", "none", "null") or _exists(text)


def _exists(text: str) -> bool:
    return "\0" not in text and os.path.exists(os.path.expanduser(text))
