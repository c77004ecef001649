"""What `devicesafe compare` costs beside one `run`, and whether that grows with the steps."""

import os
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from .real_size import LOOP, torchrun
from .timing import Row, python, ratio, seconds, take_turns, time_and_ram, watching_the_peak


def _command(words: str, steps: int, *arguments: str) -> list[str]:
    return [
        "-m",
        "devicesafe",
        *words.split(),
        "--gpus=2",
        *torchrun(2),
        LOOP,
        str(steps),
        *arguments,
    ]


def run() -> Iterator[Row]:
    times = take_turns(
        {
            "run": partial(seconds, python, *_command("run", 160)),
            "compare": partial(seconds, python, *_command("compare", 160)),
            "compare --resume": partial(
                seconds, python, *_command("compare --resume", 160, "save")
            ),
        },
        3,
    )
    for name in list(times)[1:]:
        measure = f"`{name}`, 160 steps of a small transformer on two GPUs, time"
        yield Row(measure, "`run`", f"{ratio(times[name], times['run']):.2f}x", "2.5x")
    if sys.platform == "linux":
        (ram, disk), (later_ram, later_disk) = map(_ram_and_disk, (320, 960))
        growth = f"{later_ram / ram:.2f}x; {later_disk / disk:.2f}x"
        yield Row("`compare`, 960 steps: RAM; disk", "320 steps", growth, "1x")


def _ram_and_disk(steps: int) -> tuple[int, int]:
    with tempfile.TemporaryDirectory() as folder:

        def used() -> int:
            return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())

        with watching_the_peak(used) as disk:
            _, ram = time_and_ram(*_command("compare", steps), env=os.environ | {"TMPDIR": folder})
        return ram, disk()
