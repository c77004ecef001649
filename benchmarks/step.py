"""The engine's own cost in each step, which is what a fast GPU waits for."""

import tempfile
from collections.abc import Iterator

from .timing import Row, python, ratio, take_turns

STEPS = 3000
TINY = "benchmarks.tiny_model"
SETTINGS = [
    "batch_size=8",
    "val_batch_size=1000",
    f"data.train={{_target_: {TINY}.points}}",
    f"data.val={{_target_: {TINY}.points}}",
    f"model={{_target_: {TINY}.network}}",
    "loss={_target_: torch.nn.MSELoss}",
    "metrics=null",
    "optimizer={_target_: torch.optim.SGD, lr: 0.01}",
    f"trainer.callbacks={{_target_: {TINY}.Timing}}",
    f"trainer.max_steps={STEPS}",
    f"trainer.val_check_interval={STEPS}",
    f"checkpoint.every_n_steps={STEPS}",
    "trainer.devices=1",
]


def run() -> Iterator[Row]:
    times = take_turns({"ours": _ours, "bare": _bare}, rounds=9)
    cost = ratio(times["ours"], times["bare"])
    yield Row(
        "A step of a tiny model, time", "A bare Lightning Trainer", f"{cost:.2f}x", "at most 1.2x"
    )


def _ours() -> float:
    with tempfile.TemporaryDirectory() as folder:
        return _milliseconds(python("-m", "demo", "train", *SETTINGS, f"run_dir={folder}"))


def _bare() -> float:
    return _milliseconds(python("-m", TINY, str(STEPS)))


def _milliseconds(output: str) -> float:
    return float(output.partition("ms/step")[2].split()[0])
