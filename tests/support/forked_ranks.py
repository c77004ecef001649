"""Runs scripts under the detectors in a second each, by forking ranks that torchrun would start.

It reads a job from each line of its input, and prints the outcome as a line of JSON. A job is a
list: the script, its first argument, the number of ranks, and whether to run on shapes alone.
The script's second argument is a folder.
"""

import json
import multiprocessing
import os
import runpy
import socket
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait

from devicesafe import virtual_gpus
from devicesafe.detectors import JUDGES
from devicesafe.detectors.crashes import announce
from devicesafe.detectors.session import probing
from devicesafe.simulator.patches import load_patches
from devicesafe.watching.files.view import scratch_folder
from devicesafe.watching.monitor import Monitor
from devicesafe.watching.setup import Setup
from thresholds import lower_the_threshold

TIMEOUT = 60


def run_rank(arguments, variables, log):
    os.environ.update(variables)
    os.chdir(arguments[-1])
    for descriptor in (1, 2):
        os.dup2(log.fileno(), descriptor)
    sys.argv = arguments
    if Setup.of_this_process().shapes_only:
        lower_the_threshold(16)
    with virtual_gpus(int(variables["WORLD_SIZE"])), probing():
        try:
            runpy.run_path(arguments[0], run_name="__main__")
        except Exception as error:
            announce(error)
            traceback.print_exc()
            sys.exit(1)


def run_job(script, version, size=2, shapes_only=False):
    with socket.create_server(("127.0.0.1", 0)) as free:
        world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    monitor, start = Monitor(JUDGES), time.monotonic()
    with (
        tempfile.TemporaryDirectory() as out,
        tempfile.TemporaryFile("w+") as log,
        scratch_folder() as scratch,
    ):
        monitor.expect(size, None, setup := Setup(str(scratch / "run"), shapes_only=shapes_only))
        world |= setup.variables()
        with monitor.serving() as variables:
            ranks = []
            for rank in map(str, range(size)):
                own = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": str(size)}
                call = [script, version, out], variables | world | own, log
                ranks.append(
                    multiprocessing.get_context("fork").Process(None, run_rank, None, call)
                )
                ranks[-1].start()
            while (live := [rank for rank in ranks if rank.is_alive()]) and not monitor.failed:
                if not wait([rank.sentinel for rank in live], TIMEOUT):
                    monitor.time_out(TIMEOUT)
                monitor.failed = any(rank.exitcode for rank in ranks)
            monitor.failed = any(rank.exitcode for rank in ranks)
        for rank in ranks:
            rank.join()
        log.seek(0)
        outcome = {"failed": monitor.failed, "seconds": time.monotonic() - start, "log": log.read()}
    return (
        json.loads(monitor.report.to_json()) | outcome | {"refusal": monitor.report.not_simulated}
    )


if __name__ == "__main__":
    load_patches()
    for line in sys.stdin:
        print(json.dumps(run_job(*json.loads(line))), flush=True)
