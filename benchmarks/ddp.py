"""`train` on two ranks of one thread each, against plain DDP."""

from collections.abc import Iterator
from functools import partial

from . import throughput
from .timing import Row, ratio, take_turns


def run() -> Iterator[Row]:
    for device in throughput.devices(gpus_needed=2):
        ours = partial(throughput.of_train, device, ddp=True)
        plain = partial(throughput.of_plain_loop, device, "ours", ddp=True)
        speeds = take_turns({"ours": ours, "plain": plain}, rounds=5)
        result = f"{ratio(speeds['ours'], speeds['plain']):.2f}x"
        against = "Plain DDP with our network, loss and data"
        yield Row(f"Two DDP ranks, samples/s, {device}", against, result, "0.95x")
