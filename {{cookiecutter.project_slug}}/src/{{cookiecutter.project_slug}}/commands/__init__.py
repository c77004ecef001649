"""The commands. Each is a function in the file of its name, which Python code can call too.

train.py, sweep.py, runs.py, evaluate.py, predict.py, export.py, check.py, schema.py

The other files support them:
parts.py             builds the datasets, objective and metrics that a config names
trainable.py         decides which layers of the objective train
trained.py           loads the config and the network of a checkpoint
preflight/           tests the objective and the metrics before the first step
data_report.py       builds and checks the two datasets of `train`, and prints what they found
held_out.py          keeps validation and test files apart from training files
moved_data.py        keeps a run's split when its data has moved, for `evaluate`
ranking.py           finds the score by which `runs` can compare its runs
rehearsal.py         runs a command on virtual GPUs, for `--virtual-gpus`
checked_phase.py     wraps one phase of the objective, for `check`
png.py               writes images of 8 or 16 bits, for `predict`
export_formats.py    writes safetensors, torch.export and ONNX files, for `export`
export_marks.py      tells those files from others, which `export` must not replace
"""

from typing import NamedTuple


class Outcome(NamedTuple):
    text: str | None  # None on every rank but rank 0
    status: int = 0
