"""Starts `devicesafe run` and `devicesafe compare` as users do, in the current folder."""

import json
import textwrap
from pathlib import Path

from running import python, run


def torchrun(ranks=2):
    return ["torchrun", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]


def script(source):
    Path("train.py").write_text(textwrap.dedent(source).lstrip())
    return "train.py"


def devicesafe(command, *arguments, status=0):
    """Returns the report, with the command's output as "out" and "err"."""
    words = [command, "--timeout=200", "--report=report.json", *map(str, arguments)]
    done = run(python(*words, package="devicesafe"), status=status)
    return json.loads(Path("report.json").read_text()) | {"out": done.stdout, "err": done.stderr}


def kinds(report):
    return [f"{finding['severity']} {finding['kind']}" for finding in report["findings"]]


def line_of(finding):
    return Path(finding["file"]).read_text().splitlines()[finding["line"] - 1]
