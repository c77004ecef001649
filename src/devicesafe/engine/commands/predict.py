"""The `predict` command: runs a checkpoint on files, and writes images or a CSV."""

import csv
import inspect
import io
import numbers
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from ...failures import InputError, warn
from ...images.run_rules import noting_images
from ..building.datasets import apply_run_rules
from ..building.trained import load_network, read_config
from ..config import Config, locate
from ..package import Package
from ..system.atomic import replacing, reporting_os_errors, unused_name
from ..training.devices.launch import launch
from ..training.devices.layout import Layout, plan
from ..training.devices.numerics import cuda_numerics
from ..training.randomness.global_state import restoring_global_state
from .outcome import Outcome
from .png import write_png

SIGNATURE = "devicesafe prediction"  # marks the only files that predict may replace
FORMULA = re.compile(r"\s*(?![+-]?[\d.]*\Z)[=+\-@]")  # but not a sign alone, or on a number


@restoring_global_state()
def predict(
    package: Package,
    checkpoint: str,
    source: str,
    out: str,
    overrides: Sequence[str] = (),
    trust: bool = False,
) -> Outcome:
    """Writes images with the dataset's `to_image`, or else a CSV with its `to_row`."""
    config = read_config(package, checkpoint, overrides, trust)
    apply_run_rules(config)
    if not config.data.val:
        raise InputError("predict reads files by data.val, and this run has none. Use load_model.")
    task = locate(config.data.val, "data.val")
    to_file = str(out).lower().endswith(".csv")
    as_rows = hasattr(task, "to_row") and (to_file or not hasattr(task, "to_image"))
    needed = ("find_inputs", "read_input", "to_row" if as_rows else "to_image")
    if not all(hasattr(task, name) for name in needed):
        raise InputError(
            f"predict needs the static methods find_inputs, read_input and to_image or to_row on "
            f"{config.data.val['_target_']}. The manual's your-own-task.md shows them."
        )
    path, output = Path(source).expanduser(), Path(out).expanduser()
    root = path if path.is_dir() else path.parent
    inputs, layout = _method(config, "find_inputs")(path), plan(config.trainer)
    if not as_rows:
        jobs = _pair_with_outputs(inputs, root, output)
        done = launch(_predict_rank, layout, config, checkpoint, jobs)
        return Outcome(f"Wrote {done} picture(s) to {out}" if done else None)
    if layout.rank != 0:  # one file has one writer
        return Outcome(None)
    table = output if to_file else output / "predictions.csv"
    _write_rows(layout, config, checkpoint, inputs, root, table)
    return Outcome(f"Wrote {len(inputs)} row(s) to {table}")


def _method(config: Config, name: str) -> Callable[..., Any]:
    """A static method of the dataset. Further arguments, such as `classes`, come from data.val."""
    method = getattr(locate(config.data.val, "data.val"), name)
    _, *others = inspect.signature(method).parameters.values()
    wanted = [p.name for p in others if p.default is p.empty and "VAR" not in p.kind.name]
    if missing := [argument for argument in wanted if argument not in config.data.val]:
        raise InputError(f"{name} takes {missing[0]}, so the config needs data.val.{missing[0]}.")
    # Keyword-only arguments are optional: the checkpoint's config may be older than they are.
    wanted += [p.name for p in others if p.kind is p.KEYWORD_ONLY and p.name in config.data.val]
    return partial(method, **{argument: config.data.val[argument] for argument in wanted})


def _predictor(layout: Layout, config: Config, checkpoint: str) -> Callable[[list[Path]], Any]:
    """A function from one input's files to the network's output, as a batch of one."""
    network = load_network(config, checkpoint).float().to(layout.device)
    read_input = _method(config, "read_input")
    return lambda files: network(read_input(files)[None].to(layout.device))


def _write_rows(
    layout: Layout,
    config: Config,
    checkpoint: str,
    inputs: list[list[Path]],
    root: Path,
    table: Path,
) -> None:
    if os.path.exists(table) and not (
        table.is_file() and table.read_bytes().startswith(b'"file",')
    ):
        raise InputError(f"your file {table} would be overwritten: choose another --out.")
    to_row, rows = _method(config, "to_row"), []
    run_network = _predictor(layout, config, checkpoint)
    with torch.inference_mode(), cuda_numerics(config.trainer):
        for files in inputs:
            row = to_row(run_network(files))
            if not isinstance(row, dict) or not row or "file" in row:
                raise InputError('to_row must give a dict of columns, none of them called "file".')
            cells = {_as_cell(name): _as_cell(value) for name, value in row.items()}
            rows.append({"file": _as_text(files[-1].relative_to(root)), **cells})
    columns = dict.fromkeys(name for row in rows for name in row)
    writer = csv.DictWriter(text := io.StringIO(), columns, quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    writer.writerows(rows)
    content = text.getvalue().encode(errors="surrogateescape")
    if table.exists() and table.read_bytes() != content:  # someone may have corrected its labels
        with reporting_os_errors(table):
            warn(f"the earlier {table} is now {table.rename(unused_name(table))}.")
    with replacing(table) as file:
        file.write(content)


def _as_cell(value: Any) -> Any:
    """Keeps numbers. Puts ' before text that a spreadsheet would run as a formula."""
    value = value.tolist() if hasattr(value, "tolist") else value  # tensors and arrays
    if value is None or isinstance(value, numbers.Number):
        return value
    return f"'{value}" if FORMULA.match(str(value)) else str(value)


def _as_text(file: Path) -> str:
    """Puts ./ before a name that a spreadsheet would take for a formula, a number or a date."""
    name = file.as_posix()
    return f"./{name}" if re.match(r"[=+\-@\s]|[\d.,:/eE+-]+$", name) else name


def _pair_with_outputs(
    inputs: list[list[Path]], root: Path, out: Path
) -> list[tuple[list[Path], Path]]:
    """Each input is one or more files, of which the last names the output."""
    protected = {file.resolve() for files in inputs for file in files}
    jobs: dict[str, tuple[list[Path], Path]] = {}
    for files in inputs:
        output = out / files[-1].relative_to(root).with_suffix(".png")
        if output.resolve() in protected or (os.path.exists(output) and not _is_prediction(output)):
            raise InputError(f"your file {output} would be overwritten: choose another --out.")
        name = str(output).casefold()  # many file systems ignore case
        if name in jobs:
            raise InputError(f"{jobs[name][0][-1]} and {files[-1]} would both become {output}.")
        jobs[name] = files, output
    return list(jobs.values())


def _is_prediction(path: Path) -> bool:
    try:
        with Image.open(path) as image:
            return image.info.get("Software") == SIGNATURE
    except OSError:
        return False


def _predict_rank(
    layout: Layout, config: Config, checkpoint: str, jobs: list[tuple[list[Path], Path]]
) -> int:
    to_image = _method(config, "to_image")
    run_network = _predictor(layout, config, checkpoint)
    takes_depth = "like" in inspect.signature(to_image).parameters
    with torch.inference_mode(), cuda_numerics(config.trainer):
        for files, output in jobs[layout.rank :: layout.processes]:
            with noting_images() as inputs:
                prediction = run_network(files)
            image = to_image(prediction, **{"like": inputs[-1]} if takes_depth and inputs else {})
            with replacing(output) as file:
                write_png(image, file, software=SIGNATURE)
            del prediction, image  # free them before the next input is read
    return len(jobs)
