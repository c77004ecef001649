"""`train` in one process, against a loop that shares no code with it."""

import shutil
from collections.abc import Iterator
from functools import partial

from . import throughput
from .large_images import folder_of_2k_pngs
from .timing import Row, ratio, take_turns

PLAIN = "A plain loop with a Pillow dataset of its own and the post's loss"


def run() -> Iterator[Row]:
    large = str(folder_of_2k_pngs() / "images")
    shutil.copytree("samples/val", "own_val", dirs_exist_ok=True)
    roots = [f"data.train.root={large}", "data.val.root=own_val"]
    for device in throughput.devices(gpus_needed=1):
        ours = partial(throughput.of_train, device, *roots)
        # A step takes over a second, so a few are enough.
        plain = partial(throughput.of_plain_loop, device, "plain", large, warm_up=2, steps=8)
        speeds = take_turns({"ours": ours, "plain": plain}, rounds=3)
        speedup = ratio(speeds["ours"], speeds["plain"])
        yield Row(f"Training on 2K PNGs, samples/s, {device}", PLAIN, f"{speedup:.1f}x", "10x")

        ours = partial(throughput.of_train, device)
        plain = partial(throughput.of_plain_loop, device, "plain")
        speeds = take_turns({"ours": ours, "plain": plain}, rounds=5)
        speedup = ratio(speeds["ours"], speeds["plain"])
        yield Row(f"Default training, samples/s, {device}", "That loop", f"{speedup:.2f}x", "1.6x")
