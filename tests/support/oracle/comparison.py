"""Lists where the simulator's verdicts are not CUDA's."""

import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from . import probes, verdicts

KNOWN = verdicts.RECORDED.with_name("disagreements.txt")
TARGET = 0.995  # on the release of torch that gave the verdicts
OTHER_RELEASES = "Only on a release of torch before"  # starts the last part of that file


class Comparison(NamedTuple):
    runs: int
    disagreements: list[tuple[str, str]]  # the op, module or probe, and what each side gave
    is_same_release: bool

    @property
    def agreement(self):
        return 1 - len(self.disagreements) / self.runs

    @property
    def unexplained(self):
        text = KNOWN.read_text()
        lines = (text.partition(OTHER_RELEASES)[0] if self.is_same_release else text).splitlines()
        known = {line.strip() for line in lines if line.startswith("    ")}
        return [f"{name} {details}" for name, details in self.disagreements if name not in known]

    def __str__(self):
        return f"{self.agreement:.2%} of {self.runs} verdicts agree"


def oracle(*arguments, env=None):
    subprocess.run([sys.executable, "-m", "oracle", *map(str, arguments)], env=env, check=True)


def compare(recorded, folder, stride=1):
    """Runs the simulator on what `recorded` holds CUDA's verdicts for."""
    oracle("simulate", recorded, simulated := Path(folder, "simulated.json"), "--stride", stride)
    cuda, runs, disagreements = verdicts.read(recorded)["verdicts"], 0, []
    for subject, samples in json.loads(simulated.read_text()).items():
        assert samples is not None, f"the simulator killed its process on {subject}"
        for key, row in samples.items():
            name = key if subject.startswith(probes.PREFIX) else subject
            for variant, (ours, message) in row.items():
                runs += 1
                if ours != (theirs := cuda[subject][key][variant]):
                    details = f"[{variant}] CUDA: {theirs} / simulator: {ours} {message[:200]}"
                    disagreements.append((name, details))
    releases = (verdicts.read(recorded)["torch"], torch.__version__)
    return Comparison(
        runs, disagreements, len({tuple(each.split(".")[:2]) for each in releases}) == 1
    )
