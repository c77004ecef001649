"""The command line."""

import argparse
import contextlib
import importlib
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from types import FrameType

from .errors import Failure
from .training.allocator import keep_freed_memory
from .training.records.console import forgiving_output


def make_parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    top = argparse.ArgumentParser(prog=__package__)
    commands = top.add_subparsers(dest="command", required=True)
    train = commands.add_parser("train", help="train, or continue the run in run_dir")
    evaluate = commands.add_parser("evaluate", help="score a checkpoint on held-out data")
    predict = commands.add_parser("predict", help="run a checkpoint on a picture or a folder")
    check = commands.add_parser("check", help="look for multi-GPU bugs in the objective")
    for parser in (evaluate, predict):
        parser.add_argument("checkpoint", help="such as runs/default/checkpoints/best.ckpt")
    evaluate.add_argument("--split", choices=["val", "test"], default="val", help="default: val")
    predict.add_argument("source", metavar="input", help="a picture or a folder")
    predict.add_argument("--out", required=True, metavar="DIR", help="where to write the PNGs")
    for parser in (train, check):
        parser.add_argument("--config", default="configs/default.yaml", help="default: %(default)s")
    for parser in (train, evaluate):
        parser.add_argument("--virtual-gpus", type=int, metavar="N", help="rehearse on the CPU")
    for parser in (evaluate, check):
        parser.add_argument("--json", action="store_true", dest="as_json", help="print only JSON")
    for parser in commands.choices.values():
        parser.add_argument("overrides", nargs="*", metavar="key=value", help="changes the config")
    return top, commands.choices


def parse_arguments() -> tuple[str, dict]:
    top, parsers = make_parsers()
    name = sys.argv[1] if sys.argv[1:] and sys.argv[1] in parsers else top.parse_args().command
    # Only a parser without subcommands lets flags stand between `key=value` pairs.
    return name, vars(parsers[name].parse_intermixed_args(sys.argv[2:]))


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """By file descriptor, to cover C++ and child processes too."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)


def exit_on_signal(number: int, frame: FrameType | None) -> None:
    """For the times when there is nothing to save. Training has a handler of its own."""
    if any("importlib" in caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame)):
        os._exit(128 + number)  # a library's import may swallow an exception, or abort on it
    sys.exit(128 + number)


def main() -> int:
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number and (name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN):  # nohup
            signal.signal(number, exit_on_signal)
    with forgiving_output():
        try:
            return run(*parse_arguments())
        except Failure as error:
            print(f"error: {error}" if error.status < 128 else error, file=sys.stderr)
            return error.status


def run(name: str, arguments: dict) -> int:
    from .config import load_config

    sys.path.insert(0, os.getcwd())  # as `python -m` does, so that `_target_` finds the same files
    if "config" in arguments:  # before torch is imported, so that a typo fails at once
        arguments["config"] = load_config(arguments["config"], arguments.pop("overrides"))
    if name == "train":
        keep_freed_memory()
    with stdout_to_stderr() if arguments.get("as_json") else contextlib.nullcontext():
        command = getattr(importlib.import_module(f".commands.{name}", __package__), name)
        outcome = command(**arguments)
    if outcome.text:
        print(outcome.text)
    return outcome.status


if __name__ == "__main__":
    sys.exit(main())
