"""The `sweep` command: trains each combination of `key=a,b,c`, each in its own process."""

import itertools
import math
import multiprocessing
import os
import re
import signal
import sys
import threading
import zlib
from collections.abc import Sequence
from pathlib import Path

from ...failures import Failure, InputError, warn
from ..config import Config
from ..config.credentials import censored
from ..config.loading import ConfigFiles, make_config, read_config_files
from ..config.nested import escape
from ..config.parsing import parse_override
from ..package import Package
from ..training.records.lock import FolderTaken
from ..training.records.siblings import safe_name
from .outcome import Outcome
from .runs import read_runs, table

MAX_RUNS = 10_000


def sweep(
    package: Package, config: str, overrides: Sequence[str] = (), fresh: bool = False
) -> Outcome:
    """Trains the grid from the config file. Calling it again resumes, and retries failed runs."""
    if max(int(os.environ.get(name, 1)) for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS")) > 1:
        raise InputError(
            "sweep starts each run's ranks itself, so run it without torchrun, or as a single "
            "SLURM task. To use more nodes, submit a job array."
        )
    files, grid = _grid(package, config, overrides)
    share = list(grid.items())[_job_array_slice()]
    folders, elsewhere, failed = [], [], {}
    for number, (name, settings) in enumerate(share, 1):
        try:
            run = _config_in(package, name, files, settings)
            print(f"Run {number} of {len(share)}: {(name := run.run_dir)}", flush=True)
            from ..training.devices.launch import call_in_new_process  # which imports torch

            folders.append(Path(call_in_new_process(_train, run, fresh)).expanduser())
        except FolderTaken:
            print("Another process is training it.", flush=True)
            elsewhere.append(name)
        except Failure as error:
            if error.status > 128:  # a signal
                raise
            warn(f"{name} has failed: {error}")
            failed[name] = error.status
    lines = [table(read_runs(package, folders))] if folders else []
    for names, state in ((elsewhere, "were left to another process"), (list(failed), "failed")):
        lines += [f"{len(names)} of {len(share)} runs {state}: {', '.join(names)}"] if names else []
    status = 1 if failed and (folders or elsewhere) else min(failed.values(), default=0)
    return Outcome("\n".join(lines) or "This task of the job array has no run.", status)


def _grid(
    package: Package, file: str, overrides: Sequence[str]
) -> tuple[ConfigFiles, dict[str, Sequence[str]]]:
    """Reads the files once, and returns each combination's settings by its folder's name."""
    choices = [_choices(override) for override in overrides]
    keys = [".".join(parse_override(options[0])[0]) for options in choices]
    swept = [index for index, options in enumerate(choices) if len(options) > 1]
    for index in swept:
        if keys[index] == "run_dir" or keys.count(keys[index]) > 1:
            raise InputError(f"{keys[index]} cannot be swept: give it once, and run_dir one value.")
    # A grid of one is named after all that it sets.
    if not (named := swept or [index for index, key in enumerate(keys) if key != "run_dir"]):
        raise InputError("there is nothing to sweep. Give values such as optimizer.lr=1e-3,1e-4.")
    if (size := math.prod(map(len, choices))) > MAX_RUNS:
        raise InputError(f"the grid has {size:,} runs, and the limit is {MAX_RUNS:,}.")
    files, first = read_config_files(file), [options[0] for options in choices]
    make_config(package, files, first)
    for index in swept:  # each value in one combination, so that a typo shows before any training
        for option in _worth_checking(choices[index]):
            make_config(package, files, [*first[:index], option, *first[index + 1 :]])
    labels = {option: _label(option) for index in named for option in choices[index]}
    return files, {
        _folder_name([labels[settings[index]] for index in named]): settings
        for settings in itertools.product(*choices)
    }


def _worth_checking(options: list[str]) -> list[str]:
    """Picks the values that could be refused. Of numbers, those are the least and the greatest."""
    values = {option: parse_override(option)[1] for option in options}
    kinds: dict[type, list[str]] = {int: [], float: []}
    others: list[str] = []
    for option, value in values.items():
        kinds.get(type(value), others).append(option)
    fractions = [option for option in kinds[float] if not values[option].is_integer()]
    groups = [sorted(group, key=values.__getitem__) for group in kinds.values() if group]
    return [*others, *fractions[:1], *(group[end] for group in groups for end in (0, -1))]


def _config_in(package: Package, name: str, files: ConfigFiles, settings: Sequence[str]) -> Config:
    """Makes one combination's config, in the folder `name` under its run_dir."""
    run_dir = str(Path(make_config(package, files, settings).run_dir, name))
    config = make_config(package, files, [*settings, f"run_dir={escape(run_dir)}"])
    config.default_run_dir = run_dir  # so an edited file gets a sibling folder
    return config


def _choices(override: str) -> list[str]:
    """Splits `key=a,b` into `key=a` and `key=b`, at commas outside brackets and quotes."""
    key, equals, text = override.partition("=")
    values, depth = [""], 0
    for token in re.findall(r"""(?<!\w)'[^']*'|"[^"]*"|.""", text, re.DOTALL):
        depth += (token in ("[", "{", "(")) - (token in ("]", "}", ")"))
        if token == "," and depth == 0:
            values.append("")
        else:
            values[-1] += token
    values = [value.strip() for value in values]
    if len(values) > 1 and not all(values):
        raise InputError(f"{override} has an empty value. Write no space or comma at its end.")
    if re.fullmatch(r"(range|choice|interval|glob)\(.*\)", text):
        raise InputError(f"{override}: list the values, as in {key}=1,2,3.")
    return [f"{key}{equals}{value}" for value in values]


def _label(setting: str) -> str:
    """Spells a setting in one way, whether it was typed as 1e-3 or as 0.001."""
    key, value = parse_override(setting)
    return censored(f"{'.'.join(key)}={value}")


def _folder_name(labels: list[str]) -> str:
    parts = sorted(labels)
    exact, name = "__".join(parts), "__".join(map(safe_name, parts))[:150]
    return name if name == exact else f"{name}-{zlib.crc32(os.fsencode(exact)):08x}"


def _job_array_slice() -> slice:
    """Selects this task's runs. In a SLURM job array of n tasks, each takes every n-th."""
    if "SLURM_ARRAY_TASK_ID" not in os.environ:
        return slice(None)

    def number(name: str, default: int) -> int:
        return int(os.environ.get(f"SLURM_ARRAY_TASK_{name}", default))

    count, first, step = number("COUNT", 1), number("MIN", 0), number("STEP", 1)
    last = first + (count - 1) * step
    if number("MAX", last) != last or not first <= number("ID", 0) <= last:
        raise InputError("the job array must be one range without gaps, such as --array=0-3.")
    return slice((number("ID", 0) - first) // step, None, count)


def _train(config: Config, fresh: bool) -> str:
    from .train import train

    threading.Thread(target=_stop_with_the_sweep, daemon=True).start()
    outcome = train(config, fresh=fresh)
    print(outcome.text, flush=True)
    return outcome.run_dir or config.run_dir


def _stop_with_the_sweep() -> None:
    """Stops this run if the sweep is killed, so that it saves and unlocks its folder."""
    if parent := multiprocessing.parent_process():
        parent.join()
        if sys.platform == "win32":  # where os.kill would end the process unsaved
            signal.raise_signal(signal.SIGTERM)
        else:  # to the process and not to this thread, so that it wakes a waiting main thread
            os.kill(os.getpid(), signal.SIGTERM)
