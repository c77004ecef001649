"""The RAM and the time of rehearsing a job at its real size. The Llama needs transformers."""

import re
import sys
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from .timing import Row, python, ratio, seconds, take_turns, time_and_ram

HERE = Path(__file__).parent
LLAMA, LOOP = str(HERE / "llama_fsdp.py"), str(HERE / "compared_loop.py")
RUN = ["-m", "devicesafe", "run"]
TOWER = "benchmarks.tower"


def torchrun(ranks: int) -> list[str]:
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return ["-m", "torch.distributed.run", *options]


def run() -> Iterator[Row]:
    contenders = {
        "ours": partial(seconds, python, *RUN, "--gpus=2", *torchrun(2), LOOP, "8"),
        "plain": partial(seconds, python, *torchrun(2), LOOP, "8"),
    }
    share = ratio(*take_turns(dict(contenders), 5).values())
    yield Row("`run`, 8 steps on two ranks, time", "torchrun on the CPU", f"{share:.2f}x", "1x")
    if sys.platform != "linux":
        return  # the RAM is read from /proc
    if find_spec("transformers"):
        eight = [*RUN, "--gpus=8", "--shapes-only", *torchrun(8), LLAMA]
        yield _cost("A 7B Llama under FSDP2, two steps on 8 GPUs", "6 GB", *eight)
        printed = python(*RUN, "--gpus=1", "--shapes-only", *torchrun(1), LLAMA)
        step = re.findall(r"([\d.]+) s$", printed, re.MULTILINE)[-1]
        yield Row("Its second step on one GPU, processor time", "", f"{step} s")
    train = ["-m", "demo", "train", "--virtual-gpus=8", "trainer.max_steps=2"]
    large = [f"model={{_target_: {TOWER}.Tower, width: 4096, depth: 52}}", "--shapes-only"]
    sharded = ["trainer.strategy=fsdp", "trainer.shard=[Block]"]
    yield _cost("`train`, 7B parameters, two steps on 8 GPUs", "6 GB", *train, *large, *sharded)
    nodes = [*RUN, "--gpus=8", "--nodes=8", *torchrun(8), LOOP, "2"]
    yield _cost("`run`, a small model on 8 nodes of 8 GPUs", "8 GB", *nodes)
    check = ["-m", "devicesafe", "check", f"{TOWER}:Tower", "4096", "8"]
    yield _cost("`check`, 1.07B parameters", "3 GB", *check, "--inputs", "torch:randn(8, 3, 8, 8)")


def _cost(measure: str, target: str, *arguments: str) -> Row:
    time, ram = time_and_ram(*arguments)
    return Row(f"{measure}: RAM; time", "", f"{ram / 1e9:.2f} GB; {time:.0f} s", target)
