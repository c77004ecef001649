"""`--nodes`: gives each virtual node its host name and its temp folder."""

import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .hooks import around
from .link import NODE, node_number
from .setup import Setup

SUFFIX = "-node"  # the first node has this machine's own name, so that C++ code can reach it too


def node_variables(setup: Setup, number: int) -> dict[str, str]:
    """The environment of one node's processes."""
    temp = temp_folder(setup, number)
    temp.mkdir(parents=True, exist_ok=True)
    loopback = {"linux": "lo", "darwin": "lo0"}.get(sys.platform, "")
    return {
        NODE: str(number),
        "HOSTNAME": _host_name(socket.gethostname(), number),
        "GLOO_SOCKET_IFNAME": loopback,
        **dict.fromkeys(("TMPDIR", "TMP", "TEMP"), str(temp)),
    }


def temp_folder(setup: Setup, number: int) -> Path:
    return Path(setup.folder, f"node{number}")


def _host_name(machine: str, number: int) -> str:
    return f"{machine.partition('.')[0]}{SUFFIX}{number}" if number else machine


class HostNames:
    def __init__(self) -> None:
        self.machine = socket.gethostname()

    @around("socket:gethostname", "platform:node")
    def name(self, original: Callable) -> str:
        return _host_name(self.machine, node_number())

    @around("os:uname")
    def uname(self, original: Callable) -> Any:
        system, _, *others = original()
        return os.uname_result((system, _host_name(self.machine, node_number()), *others))

    @around(*(f"socket:{name}" for name in ("gethostbyname", "gethostbyname_ex", "getaddrinfo")))
    def look_up(self, original: Callable, /, host: Any, *args: Any, **kwargs: Any) -> Any:
        return original("127.0.0.1" if self._is_virtual(host) else host, *args, **kwargs)

    @around("socket:gethostbyaddr")
    def full_name(self, original: Callable, host: str) -> tuple:
        return (host, [], ["127.0.0.1"]) if self._is_virtual(host) else original(host)

    def _is_virtual(self, host: object) -> bool:
        return str(host).startswith(self.machine.partition(".")[0] + SUFFIX)
