"""The command line: parses the arguments, and calls the command's function in commands/."""

import argparse
import atexit
import contextlib
import gc
import importlib
import os
import sys
import traceback
from collections.abc import Iterator
from types import FrameType

from ..failures import Failure, InputError
from ..installation import manual
from .package import Package
from .system.allocator import keep_freed_memory
from .system.console import forgiving_output
from .system.signals import install_stop_handler

SUMMARIES = {
    "train": "train, or continue the run in run_dir",
    "sweep": "train once for each combination of key=a,b,c",
    "runs": "compare runs, best first",
    "evaluate": "score a checkpoint on held-out data",
    "predict": "run a checkpoint on a file or a folder",
    "export": "write a checkpoint's network as safetensors, torch.export, ONNX or for Lightning",
    "check": "look for multi-GPU bugs in the objective",
    "schema": "print the config's JSON Schema, for editors",
}
# What to write in place of the commands and flags of LightningCLI and Hydra.
INSTEAD = {
    "fit": "train",
    "validate": "evaluate CHECKPOINT",
    "test": "evaluate CHECKPOINT --split test",
    **dict.fromkeys(["-m", "--multirun"], "sweep key=a,b,c"),
    **dict.fromkeys(["-c", "-cn", "--config-name"], "--config configs/NAME.yaml"),
}


def make_parsers(
    program: str,
) -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    top = argparse.ArgumentParser(
        program,
        epilog=f"The manual: {manual()}",
        formatter_class=argparse.RawDescriptionHelpFormatter,  # which keeps that path on one line
    )
    commands = top.add_subparsers(dest="command", required=True)
    train, sweep, runs, evaluate, predict, export, check, _schema = (
        commands.add_parser(name, help=text, description=text) for name, text in SUMMARIES.items()
    )
    for parser in (evaluate, predict, export):
        parser.add_argument("checkpoint", help="such as runs/default/checkpoints/best.ckpt")
        parser.add_argument("--trust", action="store_true", help="let the checkpoint run any code")
    evaluate.add_argument("--split", choices=["val", "test"], default="val", help="default: val")
    predict.add_argument("source", metavar="input", help="a file or a folder")
    predict.add_argument("--out", required=True, metavar="DIR", help="for the PNGs or the CSV")
    export.add_argument(
        "--out", required=True, metavar="FILE", help=".safetensors, .pt2, .onnx or .ckpt"
    )
    runs.add_argument("folder", nargs="?", default="runs", help="default: runs")
    runs.add_argument("--best", action="store_true", help="print only the best checkpoint's path")
    runs.add_argument("--over", metavar="KEYS", help="a mean and a spread over these, as in seed")
    for parser in (train, sweep, check):
        parser.add_argument("--config", default="configs/default.yaml", help="default: %(default)s")
    for parser in (train, sweep):
        parser.add_argument("--fresh", action="store_true", help="move an earlier run aside first")
    for parser in (train, evaluate):
        parser.add_argument("--virtual-gpus", type=int, metavar="N", help="rehearse on the CPU")
    train.add_argument("--nodes", type=int, default=1, metavar="N", help="each with those GPUs")
    train.add_argument("--memory", metavar="SIZE", help="of each virtual GPU, such as 40GB")
    train.add_argument("--shapes-only", action="store_true", help="rehearse a model of any size")
    for parser in (runs, evaluate, check):
        parser.add_argument("--json", action="store_true", dest="as_json", help="print only JSON")
    for parser in (train, sweep, evaluate, predict, export, check):
        parser.add_argument("overrides", nargs="*", metavar="key=value", help="changes the config")
    commands.choices["schema"].add_argument("--markdown", action="store_true", help="as a table")
    return top, commands.choices


def parse_arguments(program: str) -> tuple[str, dict]:
    """Returns the command's name, and the keyword arguments for its function."""
    top, parsers = make_parsers(program)
    name, *rest = sys.argv[1:] or [""]
    if name in INSTEAD:
        raise InputError(f"in place of {name}, write: {INSTEAD[name]}")
    if "=" in name:
        raise InputError(f"name the command first, as in: train {name}")
    name = name if name in parsers else top.parse_args().command
    # Only a parser without subcommands lets flags stand between `key=value` pairs.
    arguments, unknown = parsers[name].parse_known_intermixed_args(rest)
    if unknown:
        flag = unknown[0].partition("=")[0]
        if flag in INSTEAD:
            raise InputError(f"in place of {flag}, write: {INSTEAD[flag]}")
        hint = " Write a setting as key=value, without dashes." if "overrides" in arguments else ""
        raise InputError(f"{name} takes no {flag}.{hint} `{name} --help` lists what it takes.")
    return name, vars(arguments)


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keeps stdout free for JSON. It redirects the descriptor, to cover C++ and children too."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """For importing torch and Lightning, whose objects stay until the process ends."""
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # or compiled libraries report their objects as leaks
        gc.enable()


def exit_on_signal(number: int, frame: FrameType | None) -> None:
    """Exits without a traceback. Training installs its own handler, which saves first."""
    if any("importlib" in caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame)):
        os._exit(128 + number)  # a library's import may swallow an exception, or abort on it
    sys.exit(128 + number)


def main(package: Package) -> int:
    install_stop_handler(exit_on_signal)
    with forgiving_output():
        try:
            return run(package, *parse_arguments(package.name))
        except Failure as error:
            print(f"error: {error}" if error.status < 128 else error, file=sys.stderr)
            return error.status


def run(package: Package, name: str, arguments: dict) -> int:
    from .config import load_config

    sys.path.insert(0, os.getcwd())  # as `python -m` does, so that `_target_` finds the same files
    if name in ("train", "check"):  # before torch is imported, so that a typo fails at once
        arguments["config"] = load_config(package, arguments["config"], arguments.pop("overrides"))
    elif name != "schema":
        arguments["package"] = package
    if name in ("train", "check"):
        keep_freed_memory()
    with stdout_to_stderr() if arguments.get("as_json") else contextlib.nullcontext():
        with without_garbage_collection():
            command = getattr(importlib.import_module(f".commands.{name}", __package__), name)
        outcome = command(**arguments)
    if outcome.text:
        print(outcome.text)
    return outcome.status
