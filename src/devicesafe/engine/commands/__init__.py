"""The commands. Each is a function in the file of its name.

train.py, sweep.py, runs.py, evaluate.py, predict.py, export.py, check.py, schema.py

The other files support them:
outcome.py         what a command returns
groups.py          a mean and a spread over seeds or folds, for `runs`
ranking.py         finds the score by which `runs` can compare its runs
rehearsal.py       runs a command on virtual GPUs, for `--virtual-gpus`
checked_phase.py   wraps one phase of the objective, for `check`
png.py             writes images of 8 or 16 bits, for `predict`
export_formats.py  writes safetensors, torch.export and ONNX files, for `export`
export_marks.py    tells those files from others, which `export` must not replace
"""
