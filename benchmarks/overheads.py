"""What a user waits for besides training."""

import io
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from PIL import Image

from .timing import Row, peak_bytes, python, ratio, seconds, take_turns


def run() -> Iterator[Row]:
    _copy_a_run(100)
    commands = {
        "`runs`, 100 runs": partial(seconds, python, "-m", "demo", "runs", "hundred"),
        "`--help`": partial(seconds, python, "-m", "demo", "--help"),
        "A mistyped key": partial(seconds, python, "-m", "demo", "train", "sede=1", status=2),
    }
    for name, times in take_turns(dict(commands), 7).items():
        yield Row(name, "", f"{statistics.median(times):.2f} s", "0.5 s")
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree("samples/val", Path(folder, "val"))
        roots = {name: _images(Path(folder, name), int(name)) for name in ("10000", "100000")}
        runs = take_turns({name: partial(_first_step, root) for name, root in roots.items()}, 3)
    for column, (name, target) in enumerate([("Start-up time", "10x"), ("Peak memory", "1.1x")]):
        growth = ratio(*([run[column] for run in runs[count]] for count in ("100000", "10000")))
        yield Row(f"{name}, 100,000 images", "10,000", f"{growth:.2f}x", target)
    check = seconds(python, "-m", "demo", "check")
    yield Row("`check` on the default project", "", f"{check:.0f} s", "20 s")
    yield Row(
        "The generated project's tests", "", f"{seconds(python, '-m', 'pytest'):.0f} s", "120 s"
    )


def _copy_a_run(count: int) -> None:
    python("-m", "demo", "train", "trainer.max_steps=1", "run_dir=hundred/0")
    for number in range(1, count):
        shutil.copytree("hundred/0", f"hundred/{number}")


def _images(root: Path, count: int) -> Path:
    root.mkdir()
    Image.effect_noise((16, 16), 50).save(picture := io.BytesIO(), "PNG")
    for number in range(count):
        (root / f"{number}.png").write_bytes(picture.getvalue())
    return root


def _first_step(root: Path) -> tuple[float, int]:
    """Seconds and peak memory of a run of one step."""
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"run_dir={folder}", f"data.train.root={root}", "trainer.max_steps=1"]
        settings += [f"data.val.root={root.with_name('val')}", "trainer.devices=1"]
        start = time.perf_counter()
        peak = peak_bytes("-m", "demo", "train", *settings)
        return time.perf_counter() - start, peak
