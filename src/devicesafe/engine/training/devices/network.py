"""Checks that gloo will offer the other nodes an address that they can reach.

NCCL finds a network by itself. Gloo takes what the host name resolves to, which on Debian and
Ubuntu is often 127.0.1.1, and the other nodes then wait for it until the timeout.
"""

import ipaddress
import json
import os
import socket

import torch.distributed as dist

from ....failures import InputError
from .layout import Layout

INTERFACE_REMEDY = (
    "Set GLOO_SOCKET_IFNAME to the network interface that joins the nodes, such as eth0."
)


def refuse_loopback(store: dist.Store, layout: Layout) -> None:
    """Raises if a node's host name resolves to loopback. Every rank must call it.

    Nodes that share one host name are on one machine, so loopback works for them.
    """
    host = socket.gethostname()
    on_loopback = not os.environ.get("GLOO_SOCKET_IFNAME") and _is_loopback(host)
    store.set(f"host/{layout.rank}", json.dumps([host, on_loopback]))
    first_ranks = range(0, layout.processes, layout.devices)
    hosts = dict(json.loads(store.get(f"host/{rank}")) for rank in first_ranks)
    if len(hosts) > 1 and (unreachable := [name for name in hosts if hosts[name]]):
        raise InputError(
            f"the host name {unreachable[0]} resolves to loopback, where other nodes cannot "
            f"reach it. {INTERFACE_REMEDY}"
        )


def _is_loopback(host: str) -> bool:
    try:
        *_, address = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0]
    except socket.gaierror:
        return True  # gloo then falls back on loopback
    return ipaddress.ip_address(address[0]).is_loopback
