"""The command line: `check` examines a module. `run` and `compare` take a whole script."""

import argparse
import atexit
import math
import os
import re
import shlex
import sys
from pathlib import Path
from typing import NoReturn

from .checker.modes import PRECISIONS
from .checker.report import SETTINGS
from .checker.schedule import check
from .checker.target import Target, is_target
from .comparing.command import Job, compare
from .detectors import JUDGES
from .entering import simulate_this_process
from .errors import BadInput, CannotSimulate
from .installation import version
from .sizes import parse_size
from .watching.command import Launch, command_line, run_watched
from .watching.files.view import scratch_folder
from .watching.link import flush_output
from .watching.monitor import Monitor
from .watching.nodes import temp_folder
from .watching.report import RunReport
from .watching.setup import Setup


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(message)


def make_parser() -> Parser:
    parser = Parser(prog="devicesafe", description="Find multi-GPU bugs on a CPU.")
    parser.add_argument("--version", action="version", version=f"devicesafe {version()}")
    commands = parser.add_subparsers(required=True, metavar="{check,run,compare}")

    examine = commands.add_parser("check", help="find the device bugs in a module")
    examine.set_defaults(command=check_command)
    examine.add_argument(
        "module",
        nargs="*",
        metavar="MODULE [ARG ...]",
        help="FILE.py:Class or package.module:Class, then its arguments: "
        "torch.nn:Linear 3 4 bias=False, or 'torch.nn:Linear(3, 4, bias=False)'",
    )
    examine.add_argument(
        "--inputs",
        required=True,
        nargs="+",
        metavar=("FUNCTION", "ARG"),
        help="a function that returns forward's arguments, named like MODULE: torch:randn 8 3",
    )
    examine.add_argument("--gpus", type=int, default=4, metavar="N", help="default: 4")
    examine.add_argument(
        "--skip", action="append", default=[], choices=SETTINGS, help="leave out this setting"
    )
    examine.add_argument(
        "--timeout", type=float, default=60, metavar="SECONDS", help="limit per run; default: 60"
    )
    examine.add_argument(
        "--precision", default="32-true", choices=PRECISIONS, help="default: 32-true"
    )
    examine.add_argument(
        "--deterministic", action="store_true", help="allow only deterministic algorithms"
    )
    examine.add_argument("--json", action="store_true", help="print the findings as JSON")

    run = commands.add_parser("run", help="run a script on virtual GPUs, and find its bugs")
    run.set_defaults(command=run_command)
    run.add_argument("--gpus", type=int, default=4, metavar="N", help="on each node; default: 4")
    run.add_argument("--nodes", type=int, default=1, metavar="N", help="needs torchrun; default: 1")
    run.add_argument(
        "--memory", metavar="SIZE", help="memory of each GPU, such as 24GB; default: no limit"
    )
    run.add_argument(
        "--shapes-only", action="store_true", help="give large tensors no values, so any model fits"
    )
    _add_script_arguments(run)

    contrast = commands.add_parser("compare", help="find results that depend on GPUs or a resume")
    contrast.set_defaults(command=compare_command)
    contrast.add_argument("--gpus", type=int, default=4, metavar="N", help="default: 4")
    contrast.add_argument(
        "--resume", action="store_true", help="compare with a resumed run, and not with one GPU"
    )
    contrast.add_argument(
        "--resume-args", metavar="ARGS", help="added to resume, as in --resume-args='--load {out}'"
    )
    _add_script_arguments(contrast)
    return parser


def _add_script_arguments(parser: Parser) -> None:
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="limit for the whole run")
    parser.add_argument("--report", type=Path, metavar="FILE", help="write the findings as JSON")
    parser.add_argument(
        "--ignore", action="append", default=[], metavar="KIND", help="hide findings of this kind"
    )
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="MODULE [ARG ...]")
    parser.add_argument(
        "script", nargs=argparse.REMAINDER, help="(SCRIPT.py | torchrun | python) [ARG ...]"
    )


def check_command(options: argparse.Namespace) -> int:
    module, inputs = options.module, options.inputs
    # A module named after --inputs was parsed as its value.
    if not (module and is_target(module[0])):
        start = next((i for i, word in enumerate(inputs) if i and is_target(word)), len(inputs))
        module, inputs = inputs[start:] + module, inputs[:start]
    if not module:
        raise BadInput("name the module to check, as FILE.py:name or package.module:name")
    report = check(
        Target.parse(*module),
        Target.parse(*inputs),
        gpus=options.gpus,
        skip=options.skip,
        timeout=options.timeout,
        precision=options.precision,
        deterministic=options.deterministic,
    )
    print(report.to_json() if options.json else report)
    return report.exit_status


def run_command(options: argparse.Namespace) -> int:
    command = _script_command(options)
    if options.nodes < 1:
        raise BadInput(f"the number of nodes must be 1 or more, not {options.nodes}")
    memory = None if options.memory is None else parse_size(options.memory)
    monitor = Monitor(JUDGES, options.ignore)
    write_report(options.report, "")  # fails early on a bad path, and clears any earlier report

    with scratch_folder() as scratch:
        setup = Setup(str(scratch / "run"), options.nodes, options.shapes_only)
        monitor.expect(options.gpus, memory, setup)
        status = run_watched(Launch(command, monitor, options.simulate), options.timeout)
        if setup.nodes > 1 and not (status or temp_folder(setup, 1).exists()):
            reason = (
                "--nodes needs torchrun, which this command has not started: it ran on one node"
            )
            monitor.report.not_simulated = reason
    return _conclude(monitor.report, status, options.report)


def compare_command(options: argparse.Namespace) -> int:
    command, resumes = _script_command(options), options.resume or options.resume_args is not None
    if options.gpus < 2 and not resumes:
        raise BadInput("compare needs 2 or more virtual GPUs, to hold them against one")
    try:
        resume_args = shlex.split(options.resume_args or "") if resumes else None
    except ValueError as error:
        raise BadInput(f"cannot split --resume-args into words: {error}") from None
    Monitor((), options.ignore)  # which refuses an unknown kind
    write_report(options.report, "")
    job = Job(command, options.gpus, resume_args, options.timeout, options.ignore, options.simulate)
    return _conclude(*compare(job), options.report)


def _script_command(options: argparse.Namespace) -> list[str]:
    """Checks the options that `run` and `compare` share, and returns the command to start."""
    words = options.script if options.module is None else ["-m", *options.module, *options.script]
    command = command_line(words[1:] if words[:1] == ["--"] else words)
    if options.gpus < 1:
        raise BadInput(f"the number of virtual GPUs must be 1 or more, not {options.gpus}")
    if options.timeout is not None and not 0 < options.timeout < math.inf:
        raise BadInput(f"the timeout must be a positive number, not {options.timeout:g}")
    options.ignore = [kind for kinds in options.ignore for kind in kinds.split(",")]
    return command


def _conclude(report: RunReport, status: int, file: Path | None) -> int:
    write_report(file, report.to_json())
    if report.not_simulated:
        raise CannotSimulate(report.not_simulated)
    if report.findings or any(report.memory.values()) or report.shapes_only or report.compared:
        print(report, file=sys.stderr)
    return 1 if report.errors else status


def write_report(file: Path | None, text: str) -> None:
    if file is None:
        return
    if file.suffix == ".py":
        raise BadInput(f"--report needs a file name of its own, and would overwrite {file}")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    except OSError as error:
        raise BadInput(f"cannot write the report to {file}: {error.strerror}") from None


def parse(arguments: list[str] | None) -> argparse.Namespace:
    options, rest = make_parser().parse_known_args(arguments)
    # argparse does not assign a module's arguments if they follow a flag.
    if options.command is check_command and not any(re.match(r"-[^\d.]", word) for word in rest):
        options.module += rest
    elif rest:
        raise BadInput(f"unrecognized arguments: {' '.join(rest)}")
    return options


def main(arguments: list[str] | None = None) -> int:
    try:
        options = parse(arguments)
        # Only a process that is nothing but this command can stand in for a new interpreter.
        options.simulate = simulate_this_process if arguments is None else None
        return options.command(options)
    except (BadInput, CannotSimulate) as error:
        print(f"devicesafe: {error}", file=sys.stderr)
        return 2


def program() -> NoReturn:
    """Exits without unloading torch, which would take longer than a short run."""
    status = main()
    atexit._run_exitfuncs()
    flush_output()
    os._exit(status)


if __name__ == "__main__":
    program()
