"""Changes how torchrun starts its ranks: by fork, on several virtual nodes, or as one process."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

from .command import FORWARDED
from .forked import Forked, can_stand_for
from .hooks import around
from .link import NODE, Refusal, link, node_number
from .nodes import node_variables
from .processes import kill_process_trees
from .setup import Setup

PORT = "DEVICESAFE_RENDEZVOUS_PORT"
HANDLER = "torch.distributed.elastic.multiprocessing.subprocess_handler.subprocess_handler"
GRACE_SECONDS = 2  # for the other nodes to report, once one has failed


class Torchrun:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @around(f"{HANDLER}:SubprocessHandler._popen")
    def start_rank(self, original: Callable, handler: Any, args: tuple, env: dict) -> Any:
        if not _can_fork(args, env):
            return original(handler, args, env)
        return Forked(args, env, os.setsid, (handler._stdout, handler._stderr))

    @around("torch.distributed.launcher.api:launch_agent")
    def launch(self, original: Callable, config: Any, *args: Any, **kwargs: Any) -> Any:
        nodes = self.setup.nodes
        if nodes > 1 and NODE not in os.environ:
            if config.max_nodes > 1 and not config.min_nodes <= nodes <= config.max_nodes:
                reason = f"--nodes {nodes} contradicts torchrun's --nnodes {config.max_nodes}"
                link.send(Refusal(reason), wait=True)
            raise SystemExit(self._run_nodes())
        if nodes > 1 or self.setup.role:  # the runs of `compare` must not share a port
            config.min_nodes = config.max_nodes = nodes
            config.rdzv_backend, config.local_addr = "static", "127.0.0.1"
            port = os.environ.get(PORT) or _free_port()
            config.rdzv_endpoint, config.run_id = f"127.0.0.1:{port}", f"rehearsal-{port}"
            config.rdzv_configs = {"rank": node_number()}
        if self.setup.role == "one_gpu":
            config.nproc_per_node = 1
        config.monitor_interval = min(config.monitor_interval, 0.02)
        return original(config, *args, **kwargs)

    def _run_nodes(self) -> int:
        """Runs this process's own command once for each node, as a cluster's scheduler would."""
        command, port = [sys.executable, *sys.orig_argv[1:]], {PORT: str(_free_port())}
        agents: list[Any] = []
        for number in range(self.setup.nodes):
            env = os.environ | port | node_variables(self.setup, number)
            start: Any = Forked if _can_fork(command, env) else subprocess.Popen
            agents.append(start(command, env=env))

        def forward(number: int, frame: object) -> None:
            for agent in agents:
                agent.send_signal(number)

        for name in filter(vars(signal).__contains__, FORWARDED):
            signal.signal(getattr(signal, name), forward)
        while None in (statuses := [agent.poll() for agent in agents]) and not any(statuses):
            time.sleep(0.02)
        for agent in agents:
            with contextlib.suppress(subprocess.TimeoutExpired):
                agent.wait(GRACE_SECONDS / len(agents))
        kill_process_trees(agent.pid for agent in agents if agent.poll() is None)
        return int(any(statuses))


def _can_fork(command: Any, env: dict[str, str]) -> bool:
    """Only torchrun itself forks. Another launcher may have imported the script's libraries."""
    name = os.path.basename(sys.argv[0])
    in_torch = os.path.dirname(sys.argv[0]).endswith(os.path.join("torch", "distributed"))
    return (name == "torchrun" or in_torch) and can_stand_for(command, env)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
