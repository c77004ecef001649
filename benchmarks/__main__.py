"""Generates a project and prints the table: `python -m benchmarks [SUITE ...]`."""

import contextlib
import importlib
import os
import sys
import tempfile
from pathlib import Path

from .timing import python

REPO = Path(__file__).parents[1]


def main(suites: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        python("-m", "cookiecutter", str(REPO), "--no-input", "project_slug=demo")
        os.chdir("demo")
        sys.path[:0] = paths = [os.path.abspath("src"), str(REPO)]
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
        if sys.platform == "linux":
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        print("| Measure | Against | Result | Target |\n|---|---|---|---|")
        # Overheads go first: a child's peak memory is at least its parent's.
        for suite in suites or [
            "overheads",
            "training",
            "step",
            "losses",
            "simulator",
            "detectors",
        ]:
            for row in importlib.import_module(f"benchmarks.{suite}").run():
                print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
