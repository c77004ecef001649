"""The command line."""

import argparse
import contextlib
import importlib
import os
import signal
import sys
from collections.abc import Iterator

from .config import load_config
from .errors import Failure


def make_parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    top = argparse.ArgumentParser(prog=__package__)
    commands = top.add_subparsers(dest="command", required=True)
    train = commands.add_parser("train", help="train, or continue the run in run_dir")
    evaluate = commands.add_parser("evaluate", help="score a checkpoint on the validation data")
    predict = commands.add_parser("predict", help="run a checkpoint on a picture or a folder")
    check = commands.add_parser("check", help="look for multi-GPU bugs in the model and loss")
    for parser in (evaluate, predict):
        parser.add_argument("checkpoint", help="such as runs/default/checkpoints/best.ckpt")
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


def main() -> int:
    name, arguments = parse_arguments()
    sys.path.insert(0, os.getcwd())  # as `python -m` does, so that `_target_` finds the same files
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        if "config" in arguments:  # before torch is imported, so that a typo fails at once
            arguments["config"] = load_config(arguments["config"], arguments.pop("overrides"))
        with stdout_to_stderr() if arguments.get("as_json") else contextlib.nullcontext():
            command = getattr(importlib.import_module(f".commands.{name}", __package__), name)
            outcome = command(**arguments)
    except Failure as error:
        print(f"error: {error}" if error.status < 128 else error, file=sys.stderr)
        return error.status
    except KeyboardInterrupt:
        return 130
    if outcome.text:
        print(outcome.text)
    return outcome.status


if __name__ == "__main__":
    sys.exit(main())
